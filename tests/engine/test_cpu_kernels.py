"""The NumPy kernels' fast paths, against the plain way to the same result."""

import numpy as np
import pytest

import outboard as ob
from support.engine import Engine

SPECIAL = [np.nan, np.inf, -np.inf, -0.0, 0.0, 1e-42, -1e-42]


def sample(shape, dtype=np.float32):
    x = np.random.default_rng(0).standard_normal(shape) * 10
    if np.dtype(dtype).kind != "i":
        x.flat[: len(SPECIAL)] = SPECIAL
    return x.astype(dtype)


@pytest.mark.parametrize("size", [8, 50_000])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, ob.bfloat16, np.int32])
def test_relu_zeroes_what_is_below_zero_and_nothing_else(dtype, size):
    x = sample(size, dtype)
    # A large temporary, unlike an argument, is overwritten.
    for body in (ob.relu, lambda x: ob.relu(x * ob.sign(x) * ob.sign(x))):
        (result,) = Engine().run(body, x)
        assert result.dtype == x.dtype
        wide = x.astype(np.float64)
        np.testing.assert_array_equal(result.astype(np.float64), np.where(wide < 0, 0, wide))


@pytest.mark.parametrize(
    ("mask_shape", "shape"),
    [((90, 80), (80, 90)), ((90, 80), (90,)), ((90, 80), ()), ((90, 80), (3, 80, 90))],
)
def test_masking_is_exact_whatever_the_layout_of_the_mask(mask_shape, shape):
    scores, x = sample(mask_shape), sample(shape or 8)[... if shape else 7]
    (result,) = Engine().run(lambda s, x: ob.where(ob.transpose(s, (1, 0)) < 1, x, 0), scores, x)
    expected = np.where(scores.T < 1, x, 0)
    assert (result.shape, result.tobytes()) == (expected.shape, expected.tobytes())
