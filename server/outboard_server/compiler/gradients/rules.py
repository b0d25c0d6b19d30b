"""The one table of gradient rules, written in primitives.

A rule takes the result's gradient `g`, the result `y`, the operands and the parameters. It returns
a gradient or None for each operand, and need not undo broadcasting. Unused ones are never computed.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from outboard_kernels.dtypes import INT32, INT64
from outboard_kernels.program import Convolution, Shape
from outboard_server.compiler import primitives as p
from outboard_server.compiler.gradients import packed
from outboard_server.compiler.primitives import Value

Partials = Sequence[Value | None]


def _power(g: Value, y: Value, base: Value, exponent: Value) -> Partials:
    # At 0 ** n and x ** 0 the formulas give 0 * inf, so replace the operand that causes it.
    lowered = p.where(p.equal(exponent, 0), 0, exponent - 1)
    return g * exponent * base**lowered, g * y * p.log(p.where(p.equal(base, 0), 1, base))


def _arctan2(g: Value, y: Value, a: Value, b: Value) -> Partials:
    # The operands are scaled, or their squares could underflow or overflow. The origin gets 0.
    scale = p.stop_gradient(p.maximum(abs(a), abs(b)))
    scale = p.where(p.equal(scale, 0), 1, scale)
    a, b = a / scale, b / scale
    factor = g / scale / p.where(p.equal(a * a + b * b, 0), 1, a * a + b * b)
    return factor * b, -factor * a


def _extremum(g: Value, y: Value, a: Value, b: Value) -> Partials:
    share = p.where(p.equal(a, b), 0.5 * g, g)
    return p.where(_attains(a, y), share, 0), p.where(_attains(b, y), share, 0)


def _attains(x: Value, extreme: Value) -> Value:
    return p.equal(x, extreme) | p.not_equal(x, x)  # If `x` is NaN, it has made the extreme NaN.


def _reduce(g: Value, y: Value, x: Value, *, operation: str, axes: Shape, ties: str) -> Partials:
    if operation == "add":
        return [p.broadcast_to(g, x.shape)]
    chosen = _attains(x, y)
    if ties == "share":
        count = chosen.astype(x.dtype).sum(axes, keepdims=True)
        return [p.where(chosen, g / count, 0)]
    shape = [extent if axis in axes else 1 for axis, extent in enumerate(x.shape)]
    terms = math.prod(shape)
    position = p.reshape(p.iota(terms, INT32 if terms < 2**31 else INT64), shape)
    first = p.where(chosen, position, terms).min(axes, keepdims=True)
    return [p.where(p.equal(position, first), g, 0)]


def _cumsum(g: Value, y: Value, x: Value, *, axis: int) -> Partials:
    backwards = p.cumsum(p.slice_along(g, axis, None, None, -1), axis)
    return [p.slice_along(backwards, axis, None, None, -1)]


def _pad(
    g: Value, y: Value, x: Value, fill: Value, *, starts: Shape, steps: Shape, shape: Shape
) -> Partials:
    is_filled = p.embed(p.zeros_like(x), starts, steps, shape, 1)
    return p.extract(g, starts, steps, x.shape), p.where(is_filled, g, 0)


def _scatter(
    g: Value, y: Value, x: Value, indices: Value, updates: Value, *, axis: int, operation: str
) -> Partials:
    if operation == "add":
        return g, None, p.gather(g, indices, axis)
    if operation == "set":
        return p.scatter(g, indices, p.as_value(0), axis, "set"), None, p.gather(g, indices, axis)
    kept, won = _attains(x, y), _attains(updates, p.gather(y, indices, axis))
    share = g / p.scatter(kept.astype(g.dtype), indices, won.astype(g.dtype), axis)
    return p.where(kept, share, 0), None, p.where(won, p.gather(share, indices, axis), 0)


def _matmul(g: Value, y: Value, a: Value, b: Value) -> Partials:
    return _product_like(a, g, _transposed(b)), _product_like(b, _transposed(a), g)


def _product_like(model: Value, a: Value, b: Value) -> Value:
    """Return `a @ b`, transposed in memory if `model` is `w.T`, so an update of `w` walks rows."""
    while model.primitive in ("cast", "copy"):
        (model,) = model.operands
    if model.primitive == "transpose" and model.params["axes"][-2] == model.ndim - 1:
        return _transposed(_transposed(b) @ _transposed(a))
    return a @ b


def _transposed(matrices: Value) -> Value:
    return p.moveaxis(matrices, -1, -2)


def _output(x: Value, weight: Value, conv: Convolution) -> Value:
    return p.convolve("conv", x, weight, conv)


def _input(output: Value, weight: Value, conv: Convolution) -> Value:
    return p.convolve("conv_input_gradient", output, weight, conv)


def _weight(x: Value, output: Value, conv: Convolution) -> Value:
    return p.convolve("conv_weight_gradient", x, output, conv)


# The rule of a primitive with several results takes a list of their gradients, with None for each
# that has none, the list of results, and whether each operand's gradient is wanted. The operands
# and the parameters follow. It gets them as they are, without widening 16-bit floats.
SEVERAL_RULES: dict[str, Callable[..., Partials]] = {}

RULES: dict[str, Callable[..., Partials]] = {
    "copy": lambda g, y, x: [g],
    "absent_gradient": lambda g, y, zeros: [],
    "cast": lambda g, y, x, dtype: [g],
    "guard": lambda g, y, x, valid, message, reason: [g],
    "where": lambda g, y, chosen, a, b: [None, p.where(chosen, g, 0), p.where(chosen, 0, g)],
    **dict.fromkeys(
        ("stop_gradient", "sign", "floor", "ceil", "rint", "floor_divide"), lambda g, y, *xs: []
    ),
    "negative": lambda g, y, x: [-g],
    "absolute": lambda g, y, x: [g * p.sign(x)],
    "relu": lambda g, y, x: [p.where(y > 0, g, 0)],
    "sqrt": lambda g, y, x: [g / (2 * y)],
    "cbrt": lambda g, y, x: [g / (3 * y * y)],
    "exp": lambda g, y, x: [g * y],
    "expm1": lambda g, y, x: [g * p.exp(x)],
    "log": lambda g, y, x: [g / x],
    "log1p": lambda g, y, x: [g / (1 + x)],
    "erf": lambda g, y, x: [g * (2 / math.sqrt(math.pi)) * p.exp(-x * x)],
    "sigmoid": lambda g, y, x: [g * y * (1 - y)],
    "sin": lambda g, y, x: [g * p.cos(x)],
    "cos": lambda g, y, x: [-g * p.sin(x)],
    "tan": lambda g, y, x: [g * (1 + y * y)],
    "sinh": lambda g, y, x: [g * p.cosh(x)],
    "cosh": lambda g, y, x: [g * p.sinh(x)],
    "tanh": lambda g, y, x: [g * (1 - y * y)],
    "arcsin": lambda g, y, x: [g / p.sqrt((1 - x) * (1 + x))],
    "arccos": lambda g, y, x: [-g / p.sqrt((1 - x) * (1 + x))],
    "arctan": lambda g, y, x: [g / (1 + x * x)],
    "arcsinh": lambda g, y, x: [g / p.cosh(y)],
    "arccosh": lambda g, y, x: [g / p.sinh(y)],
    "arctanh": lambda g, y, x: [g / ((1 - x) * (1 + x))],
    "arctan2": _arctan2,
    "add": lambda g, y, a, b: [g, g],
    "subtract": lambda g, y, a, b: [g, -g],
    "subtract_peak": lambda g, y, x, peak: [g, -g],
    "multiply": lambda g, y, a, b: [g * b, g * a],
    "divide": lambda g, y, a, b: [g / b, -(g / b) * y],
    "remainder": lambda g, y, a, b: [g, -g * (a // b)],
    "fmod": lambda g, y, a, b: [g, -g * p.rint((a - y) / b)],
    "power": _power,
    "maximum": _extremum,
    "minimum": _extremum,
    "reduce": _reduce,
    "cumsum": _cumsum,
    "reshape": lambda g, y, x, shape: [p.reshape(g, x.shape)],
    "transpose": lambda g, y, x, axes: [p.transpose(g, np.argsort(axes).tolist())],
    "broadcast": lambda g, y, x, shape: [g],
    "slice": lambda g, y, x, starts, steps, shape: [p.embed(g, starts, steps, x.shape)],
    "pad": _pad,
    "concatenate": lambda g, y, *parts, axis: p.split(g, [x.shape[axis] for x in parts], axis),
    "windows": lambda g, y, x, sizes, **steps: [p.overlap_add(g, x.shape, **steps)],
    "overlap_add": lambda g, y, x, shape, strides, dilations: [
        p.windows(g, x.shape[: len(strides)], strides, dilations)
    ],
    "gather": lambda g, y, x, indices, axis: [p.scatter(p.zeros_like(x), indices, g, axis)],
    "scatter": _scatter,
    "matmul": _matmul,
    "dequantize": packed.dequantize,
    "conv": lambda g, y, x, w, conv: [_input(g, w, conv), _weight(x, g, conv)],
    "conv_input_gradient": lambda g, y, out, w, conv: [_output(g, w, conv), _weight(g, out, conv)],
    "conv_weight_gradient": lambda g, y, x, out, conv: [_input(out, g, conv), _output(x, g, conv)],
}
