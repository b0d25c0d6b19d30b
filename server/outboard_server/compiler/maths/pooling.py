"""Pooling over (batch, channels, *space), as reductions of sliding windows."""

import math
from typing import NamedTuple

from outboard_kernels import dtypes
from outboard_kernels.program import Shape
from outboard_protocol.errors import InvalidArgumentError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths.norms import scaled_lp_norm
from outboard_server.compiler.primitives import Axes, Value


class Window(NamedTuple):
    """How a window slides over the spatial axes."""

    sizes: Shape
    strides: Shape
    dilations: Shape
    padding: tuple[tuple[int, int], ...]
    ceil_mode: bool = False  # whether a last window may hang over the padded end

    @classmethod
    def over(
        cls, x: Value, sizes: Shape, strides: Shape, dilations: Shape, pads: Shape
    ) -> "Window":
        return cls.of_rank(p.spatial_rank(x), sizes, strides, dilations, pads)

    @classmethod
    def of_rank(
        cls, rank: int, sizes: Shape, strides: Shape, dilations: Shape, pads: Shape
    ) -> "Window":
        """Build a window. Empty lists mean defaults; `pads` has the widths before, then after."""
        strides = strides or (1,) * rank
        dilations = dilations or (1,) * rank
        pads = pads or (0,) * 2 * rank
        p.check_window(rank, window=sizes, strides=strides, dilations=dilations)
        if len(pads) != 2 * rank or min(pads) < 0:
            raise InvalidArgumentError(
                f"needs {rank} pairs of padding, none negative, not {list(pads)}"
            )
        return cls(sizes, strides, dilations, tuple(zip(pads[:rank], pads[rank:], strict=True)))

    @property
    def spans(self) -> Shape:
        return tuple((n - 1) * d + 1 for n, d in zip(self.sizes, self.dilations, strict=True))

    @property
    def tap_axes(self) -> range:
        return range(len(self.sizes))

    def padded_to_cover(self, x: Value, extra_first: bool = False) -> "Window":
        """Return this window with the padding that makes ceil(extent / stride) positions."""
        totals = [
            max(0, (-(-extent // stride) - 1) * stride + span - extent)
            for extent, stride, span in zip(x.shape[2:], self.strides, self.spans, strict=True)
        ]
        befores = [(total + extra_first) // 2 for total in totals]
        return self._replace(
            padding=tuple((b, t - b) for b, t in zip(befores, totals, strict=True))
        )

    def capped(self, space: Shape) -> "Window":
        """Cap the steps at `space`. A longer one is never taken, and could overflow an offset."""
        return self._replace(
            strides=tuple(map(min, self.strides, space)),
            dilations=tuple(map(min, self.dilations, space)),
        )

    def taps(self, x: Value, fill: float, overhang_fill: float | None = None) -> Value:
        """Return what each window covers, shaped (*sizes, batch, channels, *positions)."""
        padded = p.pad(x, self.padding, fill)
        if self.ceil_mode:
            overhang = [(0, self._overhang(axis, x.shape[2 + axis])) for axis in self.tap_axes]
            padded = p.pad(padded, overhang, fill if overhang_fill is None else overhang_fill)
        return p.windows(padded, self.sizes, self.strides, self.dilations)

    def positions(self, x: Value) -> Shape:
        """Return how many windows there are along each spatial axis."""
        return self.taps(x, 0).shape[-len(self.sizes) :]

    def _overhang(self, axis: int, extent: int) -> int:
        (before, after), stride = self.padding[axis], self.strides[axis]
        room = before + extent + after - self.spans[axis]
        last_start = -(-room // stride) * stride
        return last_start - room if last_start < before + extent else 0


def max_pool(x: Value, window: Window) -> Value:
    return p.reduce_max(window.taps(x, dtypes.lowest(x.dtype)), window.tap_axes, ties="first")


def max_pool_positions(x: Value, window: Window) -> Value:
    """Return where each window's first maximum is, in its flattened channel."""
    area = math.prod(x.shape[2:])
    taps = window.taps(x, dtypes.lowest(x.dtype))
    found = p.equal(taps, max_pool(x, window)) | p.not_equal(taps, taps)
    positions = window.taps(p.iota(area).reshape(1, 1, *x.shape[2:]), area)
    return p.where(found, positions, area).min(window.tap_axes)


def average_pool(x: Value, window: Window, count_padding: bool) -> Value:
    wide = p.widened(x)
    count: p.Operand = math.prod(window.sizes)
    if window.ceil_mode or (any(map(any, window.padding)) and not count_padding):
        ones = p.full((1, 1, *x.shape[2:]), 1, wide.dtype)
        count = window.taps(ones, int(count_padding), overhang_fill=0).sum(window.tap_axes)
    return (window.taps(wide, 0).sum(window.tap_axes) / count).astype(p.floating(x).dtype)


def lp_pool(x: Value, window: Window, order: float) -> Value:
    return p.squeeze(lp_pool_over(window.taps(x, 0), window.tap_axes, order), window.tap_axes)


def lp_pool_over(x: Value, axes: Axes, order: float) -> Value:
    """Return the norm of whole axes, which are kept."""
    unit, multiple = scaled_lp_norm(x, order, axes)
    return (unit * multiple).astype(p.floating(x).dtype)
