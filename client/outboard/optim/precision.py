"""Mixed precision for optimizers: updates in at least 32 bits, and a dynamic scale on the loss."""

import numpy as np

from outboard._src import ops
from outboard._src.ops.arguments import TensorLike
from outboard._src.tensor import Tensor, apply

# These two are the defaults of PyTorch's GradScaler.
INITIAL_SCALE = 2.0**16
_STEPS_BEFORE_GROWTH = 2000
# Without bounds, a run of NaN losses would take the scale to 0, from where it could not return.
_SCALE_BOUNDS = 2.0**-14, 2.0**64


def cast_like(value: TensorLike, other: TensorLike) -> Tensor:
    return apply("CastLike", value, other)


def wide_dtype(dtype: np.dtype) -> np.dtype:
    """Return the dtype in which a parameter of this dtype is updated."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def widened(x: TensorLike) -> Tensor:
    """Return `x` as a float of at least 32 bits."""
    return apply("outboard.Promote", x, to="wide")


def master_weight(stored: Tensor, weight: Tensor) -> Tensor:
    """Return the float32 value behind a 16-bit weight.

    Where the stored value does not round to the weight, someone has assigned the weight since the
    last update, and that assignment counts.
    """
    return ops.where(cast_like(stored, weight) == weight, stored, weight.astype(np.float32))


def unscaled(gradient: Tensor, scale: Tensor) -> Tensor:
    """Return the gradient of the loss from that of the scaled loss, with NaN for an overflow.

    Clipping would hide an infinity, and the update would not be skipped. It cannot hide a NaN.
    """
    gradient = widened(gradient)
    return gradient / scale + 0 * gradient


def next_scale(scale: Tensor, streak: Tensor, is_finite: Tensor) -> tuple[Tensor, Tensor]:
    """Halve the scale after an overflow, and double it after a long streak of updates without."""
    streak = ops.where(is_finite, streak + 1, 0)
    grows = streak >= _STEPS_BEFORE_GROWTH
    scale = ops.where(is_finite, ops.where(grows, 2 * scale, scale), scale / 2)
    return ops.clip(scale, *_SCALE_BOUNDS), ops.where(grows, 0, streak)
