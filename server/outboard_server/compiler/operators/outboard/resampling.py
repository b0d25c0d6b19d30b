"""Interpolation at positions that the caller chooses, which ONNX's Resize derives from a scale."""

import math
from typing import Literal

from outboard_protocol.errors import InvalidArgumentError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import interpolation
from outboard_server.compiler.operators.arguments import require_rank, scalar
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value


@operator("outboard", "Resample")
def resample(
    x: Value,
    positions: Value,
    smoothing: Value | None = None,
    *,
    axis: int,
    mode: Literal["linear", "cubic"] = "linear",
    cubic_coeff_a: float = -0.75,
) -> Value:
    """Interpolates an axis at these positions. `smoothing` widens the filter, against aliasing.

    The axis goes on with copies of its ends or, with `smoothing`, only its own elements count.
    """
    require_rank(positions, 1)
    if not x.shape[axis := p.axis_of(x, axis)]:
        raise ShapeError(f"cannot interpolate along axis {axis} of {x}, which is empty")
    stretch = 1 if smoothing is None else scalar(smoothing, "the smoothing").read_numbers()[0]
    if not 1 <= stretch < math.inf:
        raise InvalidArgumentError(f"the smoothing must be finite and at least 1, not {stretch}")
    kernel = interpolation.cubic(cubic_coeff_a) if mode == "cubic" else interpolation.LINEAR
    y = interpolation.filter_along(
        x,
        axis,
        p.widened(positions),
        kernel,
        stretch=stretch,
        exclude_outside=smoothing is not None,
    )
    return interpolation.rounded_like(y, x)
