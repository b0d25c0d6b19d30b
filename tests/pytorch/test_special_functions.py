"""Special functions in float64, against SciPy."""

from functools import partial

import numpy as np
import pytest
import scipy.special
import torch

POSITIVE = np.concatenate([np.geomspace(1e-200, 1e200, 101), np.linspace(0.013, 45, 400), [1, 2]])
REAL = np.concatenate([POSITIVE, -np.linspace(0.013, 25, 300), -np.geomspace(1e-200, 0.1, 20)])
MODERATE = REAL[abs(REAL) < 700]
SMALL = np.geomspace(1e-300, 0.5, 300)
FRACTIONS = np.concatenate([SMALL, 1 - SMALL, np.linspace(0, 1, 201)])

# Each has our function, SciPy's, arguments, and the absolute error that is allowed beside a root.
CASES = {
    "lgamma": (torch.lgamma, scipy.special.gammaln, REAL, 1e-14),
    "digamma": (torch.digamma, scipy.special.digamma, REAL, 1e-14),
    "trigamma": (partial(torch.polygamma, 1), partial(scipy.special.polygamma, 1), MODERATE, 0),
    "polygamma": (partial(torch.polygamma, 7), partial(scipy.special.polygamma, 7), MODERATE, 0),
    "zeta": (partial(torch.special.zeta, 2.5), partial(scipy.special.zeta, 2.5), POSITIVE, 0),
    "erfc": (torch.erfc, scipy.special.erfc, REAL, 1e-300),
    "erfcx": (torch.special.erfcx, scipy.special.erfcx, REAL, 0),
    "log_ndtr": (torch.special.log_ndtr, scipy.special.log_ndtr, MODERATE, 1e-300),
    "erfinv": (torch.erfinv, scipy.special.erfinv, np.concatenate([FRACTIONS, -FRACTIONS]), 0),
    "ndtri": (torch.special.ndtri, scipy.special.ndtri, FRACTIONS, 0),
    "i0": (torch.i0, scipy.special.i0, MODERATE, 0),
    "i1": (torch.special.i1, scipy.special.i1, MODERATE, 0),
    "i0e": (torch.special.i0e, scipy.special.i0e, REAL, 0),
    "i1e": (torch.special.i1e, scipy.special.i1e, REAL, 0),
}


@pytest.mark.parametrize(("ours", "theirs", "x", "slack"), CASES.values(), ids=CASES)
def test_a_special_function_has_twelve_digits(ours, theirs, x, slack):
    found = ours(torch.tensor(x, device="outboard")).cpu().numpy()
    np.testing.assert_allclose(found, theirs(x), rtol=1e-12, atol=slack)


def test_a_power_of_the_base_has_an_exact_logarithm():
    exponents = torch.arange(-300, 300, dtype=torch.float64)
    assert torch.equal((2**exponents).to("outboard").log2().cpu(), exponents)
    assert torch.equal((10**exponents).to("outboard").log10().cpu(), exponents)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_neighbours_and_mantissas_are_exact(dtype):
    limits = torch.finfo(dtype)
    sizes = [0, limits.tiny * limits.eps, limits.tiny, 0.3, 1, 2 - limits.eps, limits.max, np.inf]
    values = torch.tensor([*sizes, *np.negative(sizes), np.nan], dtype=dtype)
    pairs = torch.cartesian_prod(values, values).T
    for function in (torch.nextafter, lambda x, _: x.frexp()):
        found, expected = function(*pairs.to("outboard")), function(*pairs)
        torch.testing.assert_close(
            found, expected, rtol=0, atol=0, equal_nan=True, check_device=False
        )
