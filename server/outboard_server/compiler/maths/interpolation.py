"""Reading a tensor between its elements. Position i is the centre of element i."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from outboard_kernels.dtypes import FLOATS, INT64
from outboard_protocol.errors import ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths.indexing import ravel
from outboard_server.compiler.primitives import Value


class Filter(NamedTuple):
    """An interpolation filter, which weighs an element by its distance from a position."""

    radius: int  # the distance from which the weight is 0
    weight: Callable[[Value], Value]


LINEAR = Filter(1, lambda distance: p.where(distance <= 1, 1 - distance, 0))


def cubic(a: float) -> Filter:
    """Return Keys's cubic filter, whose slope at distance 1 is `a`."""

    def weight(d: Value) -> Value:
        near = ((a + 2) * d - (a + 3)) * d * d + 1
        far = a * (d - 1) * (d - 2) * (d - 2)
        return p.where(d <= 1, near, p.where(d <= 2, far, 0))

    return Filter(2, weight)


class Tap(NamedTuple):
    """For each position along one axis, an element that contributes, and how much."""

    element: Value
    weight: Value

    def only_where(self, kept: Value) -> "Tap":
        return self._replace(weight=p.where(kept, self.weight, 0))

    def only_within(self, extent: int) -> "Tap":
        return self.only_where((self.element >= 0) & (self.element < extent))


def taps_around(position: Value, kernel: Filter) -> list[Tap]:
    below = p.floor(position)
    fraction = position - below
    # The distance avoids abs, whose slope at 0 would spoil the gradient at whole positions.
    return [
        Tap((below + k).astype(INT64), kernel.weight(k - fraction if k > 0 else fraction - k))
        for k in range(1 - kernel.radius, 1 + kernel.radius)
    ]


def clamped(index: Value, extent: int) -> Value:
    return p.minimum(p.maximum(index, 0), extent - 1)


def weighted_corners(x: Value, image: Value, taps: Sequence[Sequence[Tap]]) -> list[Value]:
    """Return an interpolation's terms in (batch, channels, *space), each (*positions, channels).

    `image` holds checked indices into the batch. `taps` has a list for each spatial axis, and an
    index beyond an axis means its nearest end. All of them broadcast to the positions' shape.
    """
    batch, channels, *space = x.shape
    if 0 in space:
        raise ShapeError(f"cannot interpolate in {x}, which has an empty axis")
    pixels = p.moveaxis(p.widened(x), 1, -1).reshape(batch * math.prod(space), channels)
    terms = []
    for corner in itertools.product(*taps):
        indices = [clamped(tap.element, extent) for tap, extent in zip(corner, space, strict=True)]
        weight = functools.reduce(p.multiply, (tap.weight for tap in corner))
        picked = p.gather(pixels, ravel([image, *indices], [batch, *space]), 0)
        terms.append(picked * p.expand_dims(weight.astype(pixels.dtype), -1))
    return terms


def interpolate(x: Value, image: Value, taps: Sequence[Sequence[Tap]]) -> Value:
    """Return the sum of `weighted_corners`, in at least 32 bits."""
    return functools.reduce(p.add, weighted_corners(x, image, taps))


def rounded_like(y: Value, x: Value) -> Value:
    """Convert an interpolated `y` to the dtype of `x`, rounding it if that is an integer."""
    return y.astype(x.dtype) if x.dtype in FLOATS else p.rint(y).astype(x.dtype)


def pick_along(x: Value, axis: int, position: Value) -> Value:
    """Return the elements at whole positions. One beyond the axis means its nearest end."""
    return p.gather(x, clamped(position.astype(INT64), x.shape[axis]), axis)


def filter_along(
    x: Value,
    axis: int,
    position: Value,
    kernel: Filter,
    *,
    stretch: float = 1.0,
    exclude_outside: bool = False,
) -> Value:
    """Interpolate at a vector of positions, in at least 32 bits.

    `stretch` widens the filter, against aliasing. The axis goes on with copies of its ends,
    unless `exclude_outside` gives their weight to the others.
    """
    extent, radius, wide = x.shape[axis], math.ceil(kernel.radius * stretch), p.widened(x)
    offsets = p.iota(2 * radius).reshape(2 * radius, 1) + (1 - radius)
    index = p.floor(position) + offsets.astype(position.dtype)
    tap = Tap(index, kernel.weight(abs(index - position) / stretch))
    weight = tap.only_within(extent).weight if exclude_outside else tap.weight
    total = weight.sum(0)
    weight = (weight / p.where(p.equal(total, 0), 1, total)).astype(wide.dtype)
    weight = weight.reshape(*weight.shape, *[1] * (x.ndim - axis - 1))
    return (pick_along(wide, axis, index) * weight).sum(axis)
