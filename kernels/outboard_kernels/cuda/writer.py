"""Collects a kernel's lines of source and its arguments, and turns them into a `Launch`.

The source holds no text of a user's. Sizes, strides and constants are arguments, so one kernel
serves every shape that is laid out alike.
"""

import contextlib
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence

from outboard_kernels.cuda.plan import MAX_BLOCKS, THREADS, WIDTH, Launch, Pointer
from outboard_kernels.cuda.views import View, collapse, dense_strides, pick
from outboard_kernels.extents import opaque
from outboard_kernels.program import Shape

_FITS_32_BITS = 1 << 30  # This leaves room for a loop's last increment.


@opaque
def blocks_for(elements: int, width: int = 1) -> int:
    """Return the blocks of a kernel whose threads take `width` elements each."""
    return min(-(-elements // (width * THREADS)), MAX_BLOCKS)


def index_type(views: Iterable[View]) -> str:
    """Return the C type for indices: 32 bits where they fit, since 64-bit division is slow."""
    return "i32" if all(_fits_32_bits(*view.shape, *view.strides) for view in views) else "i64"


@opaque
def _fits_32_bits(*shape_and_strides: int) -> bool:
    """Return whether a view's size is small, and so is the distance between any two elements."""
    rank = len(shape_and_strides) // 2
    shape, strides = shape_and_strides[:rank], shape_and_strides[rank:]
    reach = sum(abs(stride) * n for stride, n in zip(strides, shape, strict=True))
    return max(reach, math.prod(shape)) < _FITS_32_BITS


@opaque
def _width_dividing(*distances: int) -> int:
    return 1 if any(distance % WIDTH for distance in distances) else WIDTH


class Writer:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._indent = "  "
        self._parameters: list[str] = []
        self._arguments: list[Pointer | int] = []
        self._shared: dict[Hashable, str] = {}

    def line(self, text: str) -> None:
        self._lines.append(self._indent + text)

    @contextlib.contextmanager
    def block(self, opening: str, closing: str = "}") -> Iterator[None]:
        self.line(f"{opening} {{")
        self._indent += "  "
        yield
        self._indent = self._indent[:-2]
        self.line(closing)

    def parameter(self, declared_type: str, value: Pointer | int, key: Hashable = None) -> str:
        """Add a kernel parameter and return its name, or return the one that `key` already has."""
        if key is None or key not in self._shared:
            self._shared[key] = f"p{len(self._arguments)}"
            self._parameters.append(f"{declared_type} {self._shared[key]}")
            self._arguments.append(value)
        return self._shared[key]

    def index(self, value: int, key: Hashable = None) -> str:
        return f"Index({self.parameter('i64', value, key)})"

    def define(self, **integers: int) -> None:
        definitions = (f"{name} = {self.index(value)}" for name, value in integers.items())
        self.line(f"const Index {', '.join(definitions)};")

    def launch(self, blocks: int) -> Launch:
        source = "\n".join([f"KERNEL({', '.join(self._parameters)}) {{", *self._lines, "}", ""])
        return Launch(source, blocks, tuple(self._arguments))


class Loop:
    """A loop over some of a kernel's axes with one flat index, and each view's offset in it."""

    def __init__(self, writer: Writer, name: str, axes: Shape, views: Sequence[View]) -> None:
        self._writer = writer
        self._name = name
        shape = pick(views[0].shape, axes)
        self._extents, strides = collapse(shape, [pick(view.strides, axes) for view in views])
        self._strides = dict(zip(views, strides, strict=True))
        self._dense = dense_strides(self._extents)
        self.count = math.prod(shape)
        self.is_trivial = not self._extents

    def unravel(self, views: Iterable[View]) -> None:
        """Write the index's coordinates, if the offsets of these views need them."""
        if all(self._strides[v] == self._dense or not any(self._strides[v]) for v in views):
            return
        name, writer = self._name, self._writer
        writer.line(f"Index {name}0 = {name};")
        for axis in range(len(self._extents) - 1, 0, -1):
            extent = writer.index(self._extents[axis], (name, axis))
            writer.line(f"const Index {name}{axis} = split_off({name}0, {extent});")

    def offset(self, view: View) -> list[str]:
        """Return the view's offset at the current index, as the C++ terms of a sum."""
        strides = self._strides[view]
        if strides == self._dense and strides:
            return [self._name]
        return [f"{self._name}{k} * {self._stride(strides, k)}" for k, s in enumerate(strides) if s]

    def inner_stride(self, view: View) -> str:
        """Return the C++ for the distance from one element of a vector to the next."""
        strides = self._strides[view]
        return self._stride(strides, len(strides) - 1) if strides and strides[-1] else "0"

    def vector_width(self, other: "Loop") -> int:
        """Return WIDTH if every vector stays within a row and is aligned if contiguous, or 1."""
        distances = (
            distance
            for view, (*outer, inner_stride) in self._strides.items()
            if inner_stride == 1
            for distance in (view.offset, *outer, *other._strides[view])
        )
        return _width_dividing(self._extents[-1], *distances)

    def _stride(self, strides: Shape, axis: int) -> str:
        if axis == len(strides) - 1 and strides[axis] == 1:
            return "1"
        return self._writer.index(strides[axis], (self._name, strides, axis))
