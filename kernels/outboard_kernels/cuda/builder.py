"""Lowers the primitives that need memory, such as reductions, products and gathers.

The planner passes in a primitive's operands as expressions, and gets back a view of its result.
What must run to fill that view is appended to `Builder.work`, as statements and calls.
"""

import functools
import math
from collections.abc import Container
from typing import TypeGuard

import numpy as np

from outboard_kernels.cuda import fixed
from outboard_kernels.cuda.convolutions import candidate_problems
from outboard_kernels.cuda.expressions import (
    Apply,
    Expr,
    inputs_of,
    largest,
    positions_of,
    rearranged,
)
from outboard_kernels.cuda.plan import (
    Command,
    Gemm,
    Launch,
    LibraryCall,
    Matrices,
    Problem,
    Region,
    aligned,
    is_aligned,
)
from outboard_kernels.cuda.statements import OpaqueCall, Reduction, Statement, Work
from outboard_kernels.cuda.thread_groups import splits_for
from outboard_kernels.cuda.views import Order, View, channels_last, collapse, pick
from outboard_kernels.dtypes import FLOATS, INT64, computed_in, identity
from outboard_kernels.extents import opaque
from outboard_kernels.program import Convolution, Shape, Spec

LIBRARY_ALIGNMENT = 16  # cuDNN requires this alignment, and cuBLAS is faster with it.
_LIBRARY_MAX_SIZE = 2**31 - 1
_CONSTANT_ALIGNMENT = 32  # the size of the widest vector


class Builder:
    """Has a method named after each primitive, which takes its spec, operands and parameters."""

    def __init__(self, tf32: bool, unsupported: Container[Problem], optimize: bool) -> None:
        self.work: list[Work] = []
        self.scratch_sizes: list[int] = []
        self.constants: dict[int, int] = {}
        self.constants_bytes = 0
        self.position = 0  # of the instruction that is being built
        self.successors: dict[Expr, View] = {}  # the copy that later users should read
        self.mutable: set[Region] = set()  # the arguments that are updated in place
        self.undoing: dict[Work, Launch] = {}  # for each such update, the launch that undoes it
        self._copies: dict[tuple[Expr, Order], View] = {}
        self._tf32 = tf32
        self.unsupported = unsupported
        self._optimize = optimize

    def scratch(self, spec: Spec, order: Order | None = None) -> View:
        self.scratch_sizes.append(spec.nbytes)
        return View.dense(Region("scratch", len(self.scratch_sizes) - 1), spec, order)

    def write(self, x: Expr, target: View, overwrites: Region | None = None) -> View:
        if target.spec.size:
            self._statement(x, target, None, overwrites)
        return target

    def computed(self, x: Expr, order: Order | None = None) -> View:
        """Return a copy of `x` in memory, by default with the order of axes of its inputs."""
        order = order or self._natural_order(x)
        if (x, order) not in self._copies or (isinstance(x, View) and x.region in self.mutable):
            view = self._copies[x, order] = self.write(x, self.scratch(x.spec, order))
            # An argument stays in memory anyway, so its copy should not be kept alive too.
            if isinstance(x, Apply) or (x.region.space == "scratch" and x.traffic >= view.traffic):
                self.successors[x] = view
        return self._copies[x, order]

    def repeatable(self, x: Expr) -> View:
        """Return `x` as a view that is cheap to read, for a user that reads each element often."""
        return x if isinstance(x, View) and x.source != "random" else self.computed(x)

    def dense(self, x: Expr, order: Order | None = None) -> View:
        """Return `x` dense and aligned, as libraries need it; by default in row-major order."""
        if _is_in_memory(x) and x.is_dense(order) and _is_aligned(x):
            return x
        return self.computed(x, order or tuple(range(len(x.shape))))

    def constant(self, result: Spec, *, data: bytes, spec: Spec) -> View:
        if spec.size == 1:
            return View.scalar(spec, data)
        if not isinstance(data, bytes):  # It holds lengths, which come as kernels' arguments.
            one, width = Spec(spec.dtype, (1,)), spec.dtype.itemsize
            parts = (View.scalar(one, _element(data, k, width)) for k in range(spec.size))
            return self.concatenate(spec, *parts, axis=0)
        start = self.constants[self.position] = aligned(self.constants_bytes, _CONSTANT_ALIGNMENT)
        self.constants_bytes = start + spec.nbytes
        view = View.dense(Region("constants", 0), spec)
        return view._replace(offset=start // spec.dtype.itemsize)

    def iota(self, result: Spec, **_: object) -> View:
        return View.counting(result)

    def random_bits(self, result: Spec, stream: Expr, *, count: int) -> View:
        words = self.dense(stream)
        region = (self.computed(words) if words.offset else words).region
        return View.dense(region, result)._replace(source="random")

    def pad(
        self, result: Spec, x: Expr, fill: Expr, *, starts: Shape, steps: Shape, shape: Shape
    ) -> View:
        out = self.scratch(result, self._natural_order(x))
        self.write(rearranged(fill, lambda view: view.broadcast(shape)), out)
        self.write(x, out.slice(starts, steps, x.shape))
        return out

    def concatenate(self, result: Spec, *parts: Expr, axis: int) -> View:
        out = self.scratch(result, self._natural_order(parts[0]))
        starts = [0] * len(result.shape)
        for part in parts:
            self.write(part, out.slice(tuple(starts), (1,) * len(starts), part.shape))
            starts[axis] += part.shape[axis]
        return out

    def overlap_add(
        self, result: Spec, x: Expr, *, shape: Shape, strides: Shape, dilations: Shape
    ) -> View:
        rank = len(strides)
        lead, space = shape[:-rank], shape[-rank:]
        windows = x if _is_in_memory(x) else self.computed(x)
        is_channels_last = len(lead) == 2 and lead[1] > 1 and windows.order[-1] == rank + 1
        planes = lead if is_channels_last else (math.prod(lead), 1)
        flat = (*x.shape[:rank], *planes, *x.shape[-rank:])
        out = self.scratch(Spec(result.dtype, (*planes, *space)), channels_last(2 + rank))
        windows = windows.reshape(flat) or _reshaped(self.dense(windows), flat)
        self.call(fixed.overlap_add(out, windows, strides, dilations), out)
        return _reshaped(out, shape)

    def gather(self, result: Spec, x: Expr, indices: Expr, *, axis: int) -> View:
        out = self.scratch(result)
        return self.call(fixed.gather(out, self.dense(x), self.dense(indices), axis), out)

    def scatter(
        self,
        result: Spec,
        x: Expr,
        indices: Expr,
        updates: Expr,
        *,
        axis: int,
        operation: str,
    ) -> View:
        indices, updates = self.dense(indices), self.dense(updates)
        out = self.write(x, self.scratch(result))
        return self.call(fixed.scatter(out, indices, updates, axis, operation), out)

    def scatter_in_place(
        self,
        result: Spec,
        x: View,
        indices: Expr,
        updates: Expr,
        old: View,
        *,
        axis: int,
        operation: str,
    ) -> View:
        indices, updates = self.dense(indices), self.dense(updates)
        self.call(fixed.scatter(x, indices, updates, axis, operation), x)
        self.undoing[self.work[-1]] = fixed.scatter(x, indices, old, axis, "set")
        return x

    def clone(self, result: Spec, x: Expr) -> View:
        return self.computed(x)

    def cumsum(self, result: Spec, x: Expr, *, axis: int) -> View:
        x, out = self.dense(x), self.scratch(result)
        carries = out  # This is a placeholder, since a single chunk reads no carry.
        if (chunks := fixed.scan_chunks(x.shape[axis])) > 1:
            shape = (*x.shape[:axis], chunks, *x.shape[axis + 1 :])
            totals = self.scratch(Spec(computed_in(x.dtype), shape))
            self.call(fixed.scan(totals, x, axis, None), totals)
            carries = self.cumsum(totals.spec, totals, axis=axis)
        return self.call(fixed.scan(out, x, axis, carries), out)

    def argsort(self, result: Spec, x: Expr, *, axis: int) -> View:
        along_axis = View.counting(Spec(INT64, (x.shape[axis], *[1] * (len(x.shape) - axis - 1))))
        order = self.write(along_axis.broadcast(x.shape), self.scratch(result))
        for launch in fixed.sort(order, self.dense(x), axis):
            self.call(launch, order)
        return order

    def reduce(self, result: Spec, x: Expr, *, operation: str, axes: Shape, **_: object) -> View:
        if x.spec.size == 0:
            start = np.array(identity(operation, x.dtype), x.dtype)
            return View.scalar(result, start.tobytes())
        order = self._natural_order(x)
        splits = splits_for(largest(inputs_of(x)), axes)
        out = self.scratch(result, order)
        if splits == 1:
            self._statement(x, out.broadcast(x.shape), Reduction(operation, axes, 1))
            return out
        rank = len(x.shape)
        parts = self.scratch(Spec(computed_in(x.dtype), (*result.shape, splits)), (*order, rank))
        first_parts = parts.transpose(range(rank)).broadcast(x.shape)
        self._statement(x, first_parts, Reduction(operation, axes, splits))
        target = _reshaped(out, (*result.shape, 1)).broadcast(parts.shape)
        self._statement(parts, target, Reduction(operation, (rank,), 1))
        return out

    def matmul(self, result: Spec, a: Expr, b: Expr) -> View:
        *batch, m, k = a.shape
        n = b.shape[-1]
        sizes = n, m, k, math.prod(batch)
        if result.dtype not in FLOATS or any(size > _LIBRARY_MAX_SIZE for size in sizes):
            return self._sum_of_products(result, a, b)
        (a, a_layout), (b, b_layout) = self.as_matrices(a), self.as_matrices(b)
        out = self.scratch(result)
        # Row-major matrices are their own transposes to cuBLAS, and (a b)' = b' a'.
        gemm = Gemm(b_layout, a_layout, *sizes, a.dtype, result.dtype, self._tf32)
        return self.call(LibraryCall((b.pointer, a.pointer, out.pointer), gemm), out)

    def _convolve(
        self, primitive: str, result: Spec, a: Expr, b: Expr, *, conv: Convolution
    ) -> Expr:
        problems = candidate_problems(primitive, conv, result.dtype, self._tf32, self._optimize)
        problem = next((p for p in problems if p not in self.unsupported), None)
        if problem is None:
            out = self.scratch(result)
            direct = fixed.convolution(primitive, out, self.dense(a), self.dense(b), conv)
            return self.call(direct, out)
        order = channels_last(len(result.shape)) if problem.channels_last else None
        a, b = (self.dense(self.cast(x, problem.dtype), order) for x in (a, b))
        out = self.scratch(Spec(problem.dtype, result.shape), order)
        self.call(LibraryCall((a.pointer, b.pointer, out.pointer), problem), out)
        return self.cast(out, result.dtype)

    conv = functools.partialmethod(_convolve, "conv")
    conv_input_gradient = functools.partialmethod(_convolve, "conv_input_gradient")
    conv_weight_gradient = functools.partialmethod(_convolve, "conv_weight_gradient")

    def _statement(
        self, x: Expr, target: View, reduction: Reduction | None, replaced: Region | None = None
    ) -> None:
        """Append a statement. Axes of extent 1 are dropped, so that they never prevent fusion."""
        positions = positions_of(x)
        if reduction or isinstance(x, View):
            positions |= {self.position}
        if 1 in x.shape:
            axes = [axis for axis, extent in enumerate(x.shape) if extent > 1]
            x, target = rearranged(x, lambda view: view.transpose(axes)), target.transpose(axes)
            if reduction:
                reduction = reduction._replace(axes=tuple(map(axes.index, reduction.axes)))
        self.work.append(Statement(x, target, positions, reduction, replaced))

    def call(self, command: Command, out: View, *more: View) -> View:
        outputs = tuple(view.region for view in (out, *more))
        self.work.append(OpaqueCall(command, outputs, frozenset([self.position])))
        return out

    def _natural_order(self, x: Expr) -> Order:
        return largest(inputs_of(x)).order if self._optimize else tuple(range(len(x.shape)))

    def as_matrices(self, x: Expr) -> tuple[View, Matrices]:
        """Return `x` with its cuBLAS layout, copied only if cuBLAS cannot take its strides."""
        if _is_in_memory(x) and (layout := _matrix_layout(x)):
            return x, layout
        rank = len(x.shape)
        within = [axis for axis in self._natural_order(x) if axis >= rank - 2]
        return self.as_matrices(self.computed(x, (*range(rank - 2), *within)))

    def _sum_of_products(self, result: Spec, a: Expr, b: Expr) -> View:
        a, b = (x if isinstance(x, View) else self.computed(x) for x in (a, b))
        shape, inner = (*a.shape, b.shape[-1]), len(a.shape) - 1
        a = a._replace(shape=shape, strides=(*a.strides, 0))
        b = b._replace(shape=shape, strides=(*b.strides[:-2], 0, *b.strides[-2:]))
        products = Apply("multiply", (a, b), result.dtype, self.position)
        if shape[inner] == 1:
            return _reshaped(self.computed(products), result.shape)
        sums = Spec(result.dtype, (*shape[:inner], 1, shape[-1]))
        return _reshaped(self.reduce(sums, products, operation="add", axes=(inner,)), result.shape)

    def cast(self, x: Expr, dtype: np.dtype) -> Expr:
        return x if x.dtype == dtype else Apply("cast", (x,), dtype, self.position)


@opaque
def _element(data: bytes, index: int, width: int) -> bytes:
    return data[index * width :][:width]


def _is_aligned(x: View) -> bool:
    return is_aligned(x.pointer.offset, LIBRARY_ALIGNMENT)


def _is_in_memory(x: Expr) -> TypeGuard[View]:
    return isinstance(x, View) and x.source == "memory"


def _reshaped(x: View, shape: Shape) -> View:
    view = x.reshape(shape)
    assert view
    return view


def _matrix_layout(x: View) -> Matrices | None:
    _, (batch_strides,) = collapse(x.shape[:-2], [x.strides[:-2]])
    batch_stride, *others = batch_strides or (0,)
    if others or batch_stride < 0:
        return None
    for transposed, axes in ((False, (-2, -1)), (True, (-1, -2))):
        (lines, length), (line_stride, stride) = pick(x.shape, axes), pick(x.strides, axes)
        leading = length if lines == 1 else line_stride
        if (stride == 1 or length == 1) and length <= leading <= _LIBRARY_MAX_SIZE:
            return Matrices(transposed, leading, batch_stride)
    return None
