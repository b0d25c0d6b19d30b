"""Where the elements of a resized axis lie in the original one."""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from outboard_kernels.dtypes import FLOAT32, FLOAT64
from outboard_kernels.extents import derived
from outboard_protocol import limits
from outboard_protocol.errors import InvalidArgumentError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.primitives import Value

Alignment: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
]
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]

# Up to this extent, float32 resolves a position to a sixteenth of an element.
_LONGEST_FLOAT32_AXIS = 2**20


def _scaled(extent: int, scale: float) -> int:
    # Scales travel as float32, whose 0.7 is a little less, and yet 10 * 0.7 must be 7.
    return int(np.float32(extent * scale) if extent <= _LONGEST_FLOAT32_AXIS else extent * scale)


class Resizing(NamedTuple):
    """The resizing of one axis. The scale need not be exactly `new / old`."""

    axis: int
    old: int
    new: int
    scale: float

    @classmethod
    def to(cls, x: Value, axis: int, new: int) -> "Resizing":
        old = x.shape[axis]
        if new < 0 or (new and not old):
            raise ShapeError(f"cannot resize axis {axis} of {x} to {new}")
        return cls(axis, old, new, new / old if new else 1.0)

    @classmethod
    def by(cls, x: Value, axis: int, scale: float) -> "Resizing":
        old = x.shape[axis]
        if not 0 < scale * max(1, old) < limits.MAX_ELEMENTS:
            raise InvalidArgumentError(f"cannot resize axis {axis} of {x} by a scale of {scale}")
        return cls(axis, old, derived(_scaled, old, scale), scale)

    def positions(self, alignment: Alignment) -> Value:
        steps = p.iota(self.new, FLOAT64)
        centres = (steps + 0.5) / self.scale
        match alignment:
            case "asymmetric":
                return steps / self.scale
            case "align_corners":
                return steps * (self.old - 1) / max(1, self.new - 1)
            case "tf_half_pixel_for_nn":
                return centres
            case "half_pixel_symmetric":
                return centres - 0.5 + (self.old - self.new / self.scale) / 2
            case "pytorch_half_pixel" if self.new == 1:
                return steps
            case _:
                return centres - 0.5

    def positions_between(self, start: Value, end: Value) -> Value:
        """Return positions that are spread evenly from one fraction of the axis to another."""
        share = p.iota(self.new, FLOAT64) if self.new != 1 else p.constant([0.5], FLOAT64)
        share = share / max(1, self.new - 1)
        return (start + share * (end - start)) * (self.old - 1)

    def nearest(self, position: Value, rounding: Rounding) -> Value:
        # Rounding sheds the scale's error, which would break ties.
        if self.old <= _LONGEST_FLOAT32_AXIS:
            position = position.astype(FLOAT32)
        match rounding:
            case "floor":
                return p.floor(position)
            case "ceil":
                return p.ceil(position)
            case "round_prefer_floor":
                return p.ceil(position - 0.5)
            case "round_prefer_ceil":
                return p.floor(position + 0.5)
