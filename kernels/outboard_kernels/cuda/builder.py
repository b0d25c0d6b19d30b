"""Builds a plan's steps for each primitive that is not elementwise."""

import math

import numpy as np

from outboard_kernels.cuda import codegen, fixed
from outboard_kernels.cuda.codegen import Formula, Teams, Term
from outboard_kernels.cuda.plan import (
    ConvolutionProblem,
    Convolve,
    Gemm,
    Matrices,
    Region,
    Step,
    aligned,
)
from outboard_kernels.cuda.views import View, collapse
from outboard_kernels.dtypes import FLOAT64, FLOATS, INT64, computed_in
from outboard_kernels.program import Convolution, Shape, Spec

_LIBRARY_ALIGNMENT = 16  # cuDNN requires it, and cuBLAS is faster with it
_LIBRARY_MAX_SIZE = 2**31 - 1


class Builder:
    """Each primitive's method takes the result's spec, the operands' views and the parameters."""

    def __init__(self, tf32: bool) -> None:
        self.steps: list[Step] = []
        self.scratch_sizes: list[int] = []
        self.constants = bytearray()
        self._tf32 = tf32

    def scratch(self, spec: Spec) -> View:
        self.scratch_sizes.append(spec.nbytes)
        return View.dense(Region("scratch", len(self.scratch_sizes) - 1), spec)

    def copy(self, source: View, target: View) -> View:
        if target.spec.size:
            self.steps.append(codegen.copy(source, target))
        return target

    def dense(self, x: View) -> View:
        is_ready = x.is_dense and x.pointer.offset % _LIBRARY_ALIGNMENT == 0
        return x if is_ready else self.copy(x, self.scratch(x.spec))

    def constant(self, result: Spec, *, data: bytes, spec: Spec) -> View:
        start = aligned(len(self.constants), _LIBRARY_ALIGNMENT)
        self.constants += bytes(start - len(self.constants)) + data
        return View.dense(Region("constants", 0), spec, start // spec.dtype.itemsize)

    def iota(self, result: Spec, *, length: int, dtype: np.dtype) -> View:
        out = self.scratch(result)
        self.steps.append(fixed.iota(out))
        return out

    def random_bits(self, result: Spec, stream: View, *, count: int) -> View:
        out = self.scratch(result)
        self.steps.append(fixed.random_bits(out, self.dense(stream)))
        return out

    def reshape(self, result: Spec, x: View, *, shape: Shape) -> View:
        return x.reshape(shape) or View.dense(self.copy(x, self.scratch(x.spec)).region, result)

    def transpose(self, result: Spec, x: View, *, axes: Shape) -> View:
        return x.transpose(axes)

    def broadcast(self, result: Spec, x: View, *, shape: Shape) -> View:
        return x.broadcast(shape)

    def slice(self, result: Spec, x: View, *, starts: Shape, steps: Shape, shape: Shape) -> View:
        return x.slice(starts, steps, shape)

    def windows(
        self, result: Spec, x: View, *, sizes: Shape, strides: Shape, dilations: Shape
    ) -> View:
        return x.windows(result.shape, strides, dilations)

    def pad(
        self, result: Spec, x: View, fill: View, *, starts: Shape, steps: Shape, shape: Shape
    ) -> View:
        out = self.copy(fill, self.scratch(result))
        self.copy(x, out.slice(starts, steps, x.shape))
        return out

    def concatenate(self, result: Spec, *parts: View, axis: int) -> View:
        out = self.scratch(result)
        starts = [0] * len(result.shape)
        for part in parts:
            self.copy(part, out.slice(tuple(starts), (1,) * len(starts), part.shape))
            starts[axis] += part.shape[axis]
        return out

    def overlap_add(
        self, result: Spec, x: View, *, shape: Shape, strides: Shape, dilations: Shape
    ) -> View:
        out = self.scratch(result)
        self.steps.append(fixed.overlap_add(out, self.dense(x), strides, dilations))
        return out

    def gather(self, result: Spec, x: View, indices: View, *, axis: int) -> View:
        out = self.scratch(result)
        self.steps.append(fixed.gather(out, self.dense(x), self.dense(indices), axis))
        return out

    def scatter(
        self, result: Spec, x: View, indices: View, updates: View, *, axis: int, operation: str
    ) -> View:
        out = self.copy(x, self.scratch(result))
        indices, updates = self.dense(indices), self.dense(updates)
        self.steps.append(fixed.scatter(out, indices, updates, axis, operation))
        return out

    def cumsum(self, result: Spec, x: View, *, axis: int) -> View:
        x, out = self.dense(x), self.scratch(result)
        carries = out  # a single chunk reads none
        if (chunks := -(-x.shape[axis] // fixed.SCAN_CHUNK)) > 1:
            shape = (*x.shape[:axis], chunks, *x.shape[axis + 1 :])
            totals = self.scratch(Spec(computed_in(x.dtype), shape))
            self.steps.append(fixed.scan(totals, x, axis, None))
            carries = self.cumsum(totals.spec, totals, axis=axis)
        self.steps.append(fixed.scan(out, x, axis, carries))
        return out

    def argsort(self, result: Spec, x: View, *, axis: int) -> View:
        length = x.shape[axis]
        positions = self.iota(Spec(INT64, (length,)), length=length, dtype=INT64)
        along_axis = Spec(INT64, (length, *[1] * (len(x.shape) - axis - 1)))
        order = self.copy(View.dense(positions.region, along_axis), self.scratch(result))
        keys = self.dense(x)
        self.steps += fixed.sort(order, keys, axis)
        return order

    def reduce(
        self, result: Spec, formula: Formula, operation: str, axes: Shape, may_split: bool = True
    ) -> View:
        teams = Teams.for_reduction(formula, axes, may_split)
        if teams.splits == 1:
            out = self.scratch(result)
            self.steps.append(codegen.reduction(formula, operation, axes, teams, out))
            return out
        partial = self.scratch(Spec(computed_in(result.dtype), (teams.splits, result.size)))
        self.steps.append(codegen.reduction(formula, operation, axes, teams, partial))
        return self.reduce(result, Formula((partial,)), operation, (0,), may_split=False)

    def matmul(self, result: Spec, a: View, b: View) -> View:
        *batch, m, k = a.shape
        n = b.shape[-1]
        if result.dtype not in FLOATS or max(m, n, k, math.prod(batch)) > _LIBRARY_MAX_SIZE:
            return self._sum_of_products(result, a, b)
        (a, a_layout), (b, b_layout) = self._as_matrices(a), self._as_matrices(b)
        out = self.scratch(result)
        # Row-major matrices are their own transposes to cuBLAS, and (a b)' = b' a'.
        pointers = (b.pointer, a.pointer, out.pointer)
        sizes = (n, m, k, math.prod(batch))
        self.steps.append(Gemm(pointers, b_layout, a_layout, *sizes, result.dtype, self._tf32))
        return out

    def conv(self, result: Spec, a: View, b: View, *, conv: Convolution) -> View:
        return self._convolve("conv", result, a, b, conv)

    def conv_input_gradient(self, result: Spec, a: View, b: View, *, conv: Convolution) -> View:
        return self._convolve("conv_input_gradient", result, a, b, conv)

    def conv_weight_gradient(self, result: Spec, a: View, b: View, *, conv: Convolution) -> View:
        return self._convolve("conv_weight_gradient", result, a, b, conv)

    def _as_matrices(self, x: View) -> tuple[View, Matrices]:
        """Describe a view to cuBLAS as it lies, transposed or not; copy it only if none can."""
        layout = _matrix_layout(x)
        if layout is not None:
            return x, layout
        return self._as_matrices(self.copy(x, self.scratch(x.spec)))

    def _sum_of_products(self, result: Spec, a: View, b: View) -> View:
        shape = (*a.shape, b.shape[-1])
        a = a._replace(shape=shape, strides=(*a.strides, 0))
        b = b._replace(shape=shape, strides=(*b.strides[:-2], 0, *b.strides[-2:]))
        products = Formula((a, b), (Term("multiply", (0, 1), result.dtype),))
        return self.reduce(result, products, "add", (len(shape) - 2,))

    def _convolve(self, primitive: str, result: Spec, a: View, b: View, conv: Convolution) -> View:
        a, b, out = self.dense(a), self.dense(b), self.scratch(result)
        direct = fixed.convolution(primitive, out, a, b, conv)
        if result.dtype == FLOAT64:
            self.steps.append(direct)
        else:
            problem = ConvolutionProblem(primitive, _at_least_2d(conv), result.dtype, self._tf32)
            self.steps.append(Convolve((a.pointer, b.pointer, out.pointer), problem, direct))
        return out


def _matrix_layout(x: View) -> Matrices | None:
    _, (batch_strides,) = collapse(x.shape[:-2], [x.strides[:-2]])
    batch_stride, *others = batch_strides or (0,)
    if others or batch_stride < 0:
        return None
    for transposed, order in ((False, 1), (True, -1)):
        (lines, length), (line_stride, stride) = x.shape[-2:][::order], x.strides[-2:][::order]
        leading = length if lines == 1 else line_stride
        if (stride == 1 or length == 1) and length <= leading <= _LIBRARY_MAX_SIZE:
            return Matrices(transposed, leading, batch_stride)
    return None


def _at_least_2d(conv: Convolution) -> Convolution:
    if len(conv.window) > 1:
        return conv
    x, weight, y = ((*shape[:2], 1, shape[2]) for shape in (conv.input, conv.weight, conv.output))
    return Convolution(x, weight, y, (1, *conv.strides), (0, *conv.padding), (1, *conv.dilations))
