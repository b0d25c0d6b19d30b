"""Whether two computations of one result agree, as far as rounding lets them."""

import numpy as np

from outboard_kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FLOATS

# Each leaves room for summing in another order, but not for computing in the next coarser format.
_TOLERANCES = {FLOAT64: 1e-11, FLOAT32: 1e-4, FLOAT16: 4e-3, BFLOAT16: 2e-2}
_TF32_TOLERANCE = 1e-2  # it has float16's bits, but its operands are rounded too, or cut short


def tolerance_for(dtype: np.dtype, tf32: bool = False) -> float:
    """Integers must be exact."""
    return _TF32_TOLERANCE if tf32 and dtype == FLOAT32 else _TOLERANCES.get(dtype, 0)


@np.errstate(all="ignore")
def disagreement(
    actual: np.ndarray, expected: np.ndarray, tolerance: float, typical: float | None = None
) -> str:
    """What is wrong with `actual`, in words, or "" if nothing is.

    An error is measured against the element's size plus that of a `typical` element, since a sum
    that cancels keeps the rounding errors of its terms. By default that is the mean size.
    """
    if expected.dtype in FLOATS:
        actual, expected = actual.astype(FLOAT64), expected.astype(FLOAT64)
        if typical is None:
            finite = np.abs(expected[np.isfinite(expected)])
            typical = finite.mean() if finite.size else 0
        is_right = np.isclose(actual, expected, tolerance, tolerance * typical, equal_nan=True)
    else:
        is_right = actual == expected
    if is_right.all():
        return ""
    first = np.argmin(is_right)
    return (
        f"{is_right.size - is_right.sum():,} of {is_right.size:,} values are wrong, "
        f"such as {actual.flat[first]} in place of {expected.flat[first]}"
    )
