"""Matrix products, convolutions and sliding windows."""

import math
from collections.abc import Sequence

import numpy as np

from outboard_kernels.dtypes import FLOAT32, FLOATS
from outboard_kernels.program import Convolution, Shape, Spec
from outboard_protocol.errors import InvalidArgumentError, ShapeError
from outboard_server.compiler.primitives.promotion import broadcast_shapes, promote, require_dtype
from outboard_server.compiler.primitives.shapes import broadcast_to, expand_dims, full, pad, squeeze
from outboard_server.compiler.primitives.value import Value, checked_spec, current_trace, emit

Padding = Sequence[tuple[int, int]]


def matmul(a: Value, b: Value) -> Value:
    """Multiply as NumPy does: leading axes broadcast, and a vector is a row or a column."""
    if not a.ndim or not b.ndim:
        raise ShapeError(f"cannot multiply {a} by {b}: a scalar is not a matrix")
    inner, other = a.shape[-1], b.shape[-min(2, b.ndim)]
    if inner != other:
        raise ShapeError(f"cannot multiply {a} by {b}: {inner} != {other}")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if batch is None:
        raise ShapeError(f"cannot multiply {a} by {b}: the leading axes do not broadcast")
    if b.ndim == 1:
        return squeeze(matmul(a, expand_dims(b, 1)), -1)
    if a.ndim == 1:
        return squeeze(matmul(expand_dims(a, 0), b), -2)
    # As one tall product, this needs no batch for b's gradient either.
    if b.ndim == 2 and a.ndim > 2:
        rows = a.reshape(math.prod(a.shape[:-1]), inner)
        return matmul(rows, b).reshape(*a.shape[:-1], b.shape[-1])
    dtype, operands = multiplicands(a, b)
    a, b = (broadcast_to(x, batch + x.shape[-2:]) for x in operands)
    spec = checked_spec(a.dtype, (*batch, a.shape[-2], b.shape[-1]))
    if not inner or not spec.size:  # A kernel would still walk through a huge, empty batch.
        return full(spec.shape, 0, dtype)
    return emit("matmul", (a, b), spec).astype(dtype)


def multiplicands(a: Value, b: Value) -> tuple[np.dtype, list[Value]]:
    """Return a product's dtype, and its operands as they are multiplied (autocast rounds them)."""
    operands = promote(a, b)
    dtype, rounded = operands[0].dtype, current_trace.get().autocast
    if dtype == FLOAT32 and rounded is not None:
        operands = [operand.astype(rounded) for operand in operands]
    return dtype, operands


def check_window(rank: int, **settings: Sequence[int]) -> None:
    """Require one positive number for each spatial axis."""
    for name, numbers in settings.items():
        if len(numbers) != rank or min(numbers) < 1:
            raise InvalidArgumentError(
                f"{name} must be {rank} positive numbers, one for each spatial axis, "
                f"not {list(numbers)}"
            )


def spatial_rank(x: Value) -> int:
    if not 3 <= x.ndim <= 5:
        raise ShapeError(f"needs (batch, channels) and 1 to 3 spatial axes, and got {x}")
    return x.ndim - 2


def _positions(x: Value, space: Shape, sizes: Shape, strides: Shape, dilations: Shape) -> Shape:
    check_window(len(space), window=sizes, strides=strides, dilations=dilations)
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(sizes, dilations, strict=True)]
    if any(span > extent for span, extent in zip(spans, space, strict=True)):
        raise ShapeError(f"a window that spans {spans} does not fit in {x} and its padding")
    return tuple((n - span) // s + 1 for n, span, s in zip(space, spans, strides, strict=True))


def windows(x: Value, sizes: Shape, strides: Shape, dilations: Shape) -> Value:
    """Return windows over the last 1 to 3 axes, shaped (*sizes, *leading axes, *positions)."""
    lead = x.ndim - len(sizes)
    positions = _positions(x, x.shape[lead:], sizes, strides, dilations)
    spec = checked_spec(x.dtype, (*sizes, *x.shape[:lead], *positions))
    strides, dilations = _capped(strides, x.shape[lead:]), _capped(dilations, x.shape[lead:])
    return emit("windows", (x,), spec, sizes=sizes, strides=strides, dilations=dilations)


def _capped(steps: Shape, space: Shape) -> Shape:
    """Cap steps at the extents. A longer one is never taken, and could overflow an offset."""
    return tuple(map(min, steps, space))


def overlap_add(x: Value, shape: Shape, strides: Shape, dilations: Shape) -> Value:
    """Add windows up into a tensor of `shape`. This is the adjoint of `windows`."""
    spec = Spec(x.dtype, shape)
    return emit("overlap_add", (x,), spec, shape=shape, strides=strides, dilations=dilations)


def conv(
    x: Value, weight: Value, strides: Shape, padding: Padding, dilations: Shape, groups: int
) -> Value:
    """Correlate (batch, channels, *space) with (filters, channels / groups, *window)."""
    rank = spatial_rank(x)
    if weight.ndim != x.ndim or groups < 1 or weight.shape[0] % groups:
        raise ShapeError(f"cannot convolve {x} with {weight} in {groups} group(s)")
    if x.shape[1] != weight.shape[1] * groups:
        raise ShapeError(
            f"cannot convolve {x} with {weight} in {groups} group(s): "
            f"{x.shape[1]} channels != {weight.shape[1] * groups}"
        )
    if len(padding) != rank or min(map(min, padding)) < 0:
        raise InvalidArgumentError(f"padding must be {rank} pairs of widths, not {list(padding)}")
    space = tuple(n + sum(widths) for n, widths in zip(x.shape[2:], padding, strict=True))
    checked_spec(x.dtype, (*x.shape[:2], *space))
    positions = _positions(x, space, weight.shape[2:], strides, dilations)
    dtype, (x, weight) = multiplicands(x, weight)
    require_dtype(x, FLOATS, "floats")
    spec = checked_spec(x.dtype, (x.shape[0], weight.shape[0], *positions))
    if x.size == 0 or weight.size == 0:
        return full(spec.shape, 0, dtype)
    # cuDNN pads both sides alike, so any excess on one side is padded here.
    shared = tuple(map(min, padding))
    x = pad(x, [(max(0, before - after), max(0, after - before)) for before, after in padding])
    strides, dilations = _capped(strides, space), _capped(dilations, space)
    geometry = Convolution(x.shape, weight.shape, spec.shape, strides, shared, dilations)
    return convolve("conv", x, weight, geometry).astype(dtype)


def convolve(primitive: str, a: Value, b: Value, geometry: Convolution) -> Value:
    """Emit one of a convolution's input, weight and output, computed from the other two."""
    shape = {
        "conv": geometry.output,
        "conv_input_gradient": geometry.input,
        "conv_weight_gradient": geometry.weight,
    }[primitive]
    return emit(primitive, (a, b), checked_spec(a.dtype, shape), conv=geometry)
