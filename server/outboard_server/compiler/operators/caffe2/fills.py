"""Operators that fill a new tensor.

Its shape is `shape` or, given an input, that input's shape followed by `extra_shape`. With
`input_as_shape`, the input's contents stand for its shape.
"""

import math

import numpy as np

from outboard_kernels.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INT32, INT64
from outboard_kernels.program import Shape
from outboard_protocol.errors import GraphError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import distributions
from outboard_server.compiler.operators.arguments import read_ints, scalar
from outboard_server.compiler.operators.caffe2.data_types import dtype_of
from outboard_server.compiler.operators.onnx.shapes import arange
from outboard_server.compiler.operators.registry import Ints, operator
from outboard_server.compiler.primitives import Operand, Value


def _shape(like: Value | None, shape: Ints, extra_shape: Ints, input_as_shape: bool) -> Shape:
    if like is None:
        if extra_shape or input_as_shape:
            raise GraphError("extra_shape and input_as_shape need an input")
    elif shape:
        raise GraphError("takes a shape or an input, not both")
    else:
        shape = (*(read_ints(like, "the shape") if input_as_shape else like.shape), *extra_shape)
    return p.checked_spec(BOOL, shape).shape


@operator("caffe2", "ConstantFill")
def constant_fill(
    like: Value | None = None,
    fill: Value | None = None,
    *,
    value: int | float = 0.0,
    dtype: int | str | None = None,
    shape: Ints = (),
    extra_shape: Ints = (),
    input_as_shape: bool = False,
) -> Value:
    """Repeats `value`, or the second input. With no `dtype`, an integer `value` gives int64."""
    implied = INT64 if isinstance(value, int) else FLOAT32
    element = value if fill is None else p.stop_gradient(scalar(fill, "the value"))
    extents = _shape(like, shape, extra_shape, input_as_shape)
    return p.full(extents, element, implied if dtype is None else dtype_of(dtype))


def _register_given_tensor_fill(name: str, default: np.dtype) -> None:
    @operator("caffe2", name, doc=f"A tensor of these `values`, {default} by default.")
    def given_tensor_fill(
        like: Value | None = None,
        *,
        values: np.ndarray | None = None,
        dtype: int | str | None = None,
        shape: Ints = (),
        extra_shape: Ints = (),
        input_as_shape: bool = False,
    ) -> Value:
        extents = _shape(like, shape, extra_shape, input_as_shape)
        given = p.constant(() if values is None else values)
        if given.size != math.prod(extents):
            raise ShapeError(f"got {given.size} values for the shape {list(extents)}")
        # As in Caffe2, `dtype` cannot overrule a type that the operator's name gives.
        chosen = dtype_of(dtype) if dtype is not None and default == FLOAT32 else default
        return p.reshape(given, extents).astype(chosen)


_register_given_tensor_fill("GivenTensorFill", FLOAT32)
_register_given_tensor_fill("GivenTensorBoolFill", BOOL)
_register_given_tensor_fill("GivenTensorDoubleFill", FLOAT64)
_register_given_tensor_fill("GivenTensorIntFill", INT32)
_register_given_tensor_fill("GivenTensorInt64Fill", INT64)


@operator("caffe2", "Range")
def count(start: Value, stop: Value | None = None, step: Value | None = None) -> Value:
    """start, start + step and so on, short of stop. One input is the stop."""
    if stop is None:
        start, stop = p.zeros_like(start), start
    bounds = start, stop, p.full((), 1, start.dtype) if step is None else step
    start, stop, step = p.promote(*(scalar(bound, "a bound") for bound in bounds))
    if start.dtype not in FLOATS or step.read() == 0:
        return arange(start, stop, step)
    # Caffe2 counts in the bounds' own precision, in which 0.3 is three steps of 0.1 and no more.
    return start + step * arange(0, p.ceil((stop - start) / step), 1)


def _bounds(
    low: Value | None,
    high: Value | None,
    shape: Shape,
    minimum: float | None,
    maximum: float | None,
) -> tuple[Shape, Operand, Operand]:
    """Return a uniform fill's shape and range. Inputs with `high < low` empty the first axis."""
    if low is None and high is None:
        return shape, 0 if minimum is None else minimum, 1 if maximum is None else maximum
    if low is None or high is None or (minimum, maximum) != (None, None):
        raise GraphError("takes min and max either both as inputs or as attributes")
    low, high = p.stop_gradient(scalar(low, "min")), p.stop_gradient(scalar(high, "max"))
    if shape and (high < low).read():
        return (0, *shape[1:]), low, low
    return shape, low, high


@operator("caffe2", "UniformFill", random=True)
def uniform_fill(
    like: Value | None = None,
    low: Value | None = None,
    high: Value | None = None,
    *,
    min: float | None = None,
    max: float | None = None,
    shape: Ints = (),
    extra_shape: Ints = (),
    input_as_shape: bool = False,
) -> Value:
    """Uniform float32 numbers between `min` (0) and `max` (1), which may be inputs."""
    extents = _shape(like, shape, extra_shape, input_as_shape)
    shape_and_range = _bounds(low, high, extents, min, max)
    return distributions.uniform_between(p.next_draw(), *shape_and_range, FLOAT32)


@operator("caffe2", "UniformIntFill", random=True)
def uniform_int_fill(
    like: Value | None = None,
    low: Value | None = None,
    high: Value | None = None,
    *,
    min: int | None = None,
    max: int | None = None,
    shape: Ints = (),
    extra_shape: Ints = (),
    input_as_shape: bool = False,
) -> Value:
    """Uniform int32 numbers from `min` (0) to `max` (1) inclusive, which may be inputs."""
    extents = _shape(like, shape, extra_shape, input_as_shape)
    shape_and_range = _bounds(low, high, extents, min, max)
    return distributions.integers(p.next_draw(), *shape_and_range, INT32, endpoint=True)


@operator("caffe2", "GaussianFill", random=True)
def gaussian_fill(
    like: Value | None = None,
    *,
    mean: float = 0.0,
    std: float = 1.0,
    shape: Ints = (),
    extra_shape: Ints = (),
    input_as_shape: bool = False,
) -> Value:
    """Normal float32 numbers."""
    extents = _shape(like, shape, extra_shape, input_as_shape)
    return distributions.normal_around(p.next_draw(), extents, mean, std, FLOAT32)


def _fan(shape: Shape, axis: int) -> int:
    """Return how many weights there are for each index along an axis."""
    if len(shape) <= axis:
        raise ShapeError(f"needs a shape of rank {axis + 1} or more, and got {list(shape)}")
    return max(1, math.prod(shape[:axis]) * math.prod(shape[axis + 1 :]))


@operator("caffe2", "XavierFill", random=True)
def xavier_fill(
    like: Value | None = None,
    *,
    shape: Ints = (),
    extra_shape: Ints = (),
    input_as_shape: bool = False,
) -> Value:
    """Uniform float32 numbers of variance 1 / fan-in, which is the size over the first extent."""
    extents = _shape(like, shape, extra_shape, input_as_shape)
    bound = math.sqrt(3 / _fan(extents, 0))
    return distributions.uniform_between(p.next_draw(), extents, -bound, bound, FLOAT32)


@operator("caffe2", "MSRAFill", random=True)
def msra_fill(
    like: Value | None = None,
    *,
    shape: Ints = (),
    extra_shape: Ints = (),
    input_as_shape: bool = False,
) -> Value:
    """Normal float32 numbers of variance 2 / fan-out, which is the size over the second extent."""
    extents = _shape(like, shape, extra_shape, input_as_shape)
    std = math.sqrt(2 / _fan(extents, 1))
    return distributions.normal_around(p.next_draw(), extents, 0, std, FLOAT32)
