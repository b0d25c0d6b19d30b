"""Compares two computations of one result, allowing for differences in rounding."""

import numpy as np

from outboard_kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FLOATS

# A tolerance allows summing in another order, but not computing in the next coarser format.
_TOLERANCES = {FLOAT64: 1e-11, FLOAT32: 1e-4, FLOAT16: 4e-3, BFLOAT16: 2e-2}
_TF32_TOLERANCE = 1e-2  # TF32 has float16's precision, and it also rounds the operands.


def tolerance_for(dtype: np.dtype, tf32: bool = False) -> float:
    """Return the relative error that results of this dtype may have. For integers it is 0."""
    return _TF32_TOLERANCE if tf32 and dtype == FLOAT32 else _TOLERANCES.get(dtype, 0)


@np.errstate(all="ignore")
def disagreement(
    actual: np.ndarray, expected: np.ndarray, tolerance: float, typical: float | None = None
) -> str:
    """Describe how `actual` differs from `expected`, or return "" if they agree.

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
