"""Elementwise primitives. They promote and broadcast their operands."""

from collections.abc import Callable

import numpy as np

from outboard_kernels.dtypes import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT8,
    INT64,
    INTEGERS,
    UINT64,
)
from outboard_kernels.extents import derived
from outboard_kernels.program import Spec
from outboard_protocol import errors
from outboard_protocol.errors import DtypeError
from outboard_server.compiler.primitives.promotion import (
    as_value,
    cast,
    common_dtype,
    common_shape,
    convert,
    fits,
    joint_weakness,
    promote,
    promote_types,
    working_dtype,
)
from outboard_server.compiler.primitives.shapes import broadcast_to
from outboard_server.compiler.primitives.value import Operand, Value, checked_spec, emit

# A rule maps the operands' common dtype to the one that a primitive works in, or to None to refuse.
DtypeRule = Callable[[np.dtype], np.dtype | None]


def _any(dtype: np.dtype) -> np.dtype:
    return dtype


def _signed(dtype: np.dtype) -> np.dtype | None:
    return None if dtype == BOOL else dtype


def _number(dtype: np.dtype) -> np.dtype:
    return INT8 if dtype == BOOL else dtype


def _bits(dtype: np.dtype) -> np.dtype | None:
    return None if dtype in FLOATS else dtype


def _integer(dtype: np.dtype) -> np.dtype | None:
    return _bits(_number(dtype))


def _real(dtype: np.dtype) -> np.dtype:
    return dtype if dtype in FLOATS else FLOAT16 if dtype.itemsize == 1 else FLOAT32


def _quotient(dtype: np.dtype) -> np.dtype:
    return dtype if dtype in FLOATS else FLOAT32


def _elementwise(primitive: str, rule: DtypeRule) -> Callable[..., Value]:
    """Return the function that emits a primitive, in the dtype that `rule` chooses."""

    def apply(*operands: Operand) -> Value:
        values = [as_value(operand) for operand in operands]
        dtype = rule(common_dtype(values))
        if dtype is None:
            raise DtypeError(f"{primitive} is not defined for {' and '.join(map(str, values))}")
        weak = joint_weakness(values)
        if weak and dtype in FLOATS:
            dtype = FLOAT64
        working = working_dtype(values, dtype)
        result = cast(_emit(primitive, values, working, working), dtype)
        result.weak = weak
        return result

    return apply


def _emit(primitive: str, values: list[Value], dtype: np.dtype, result: np.dtype) -> Value:
    shape = common_shape(*values)
    spec = Spec(result, shape) if shape == values[0].shape else checked_spec(result, shape)
    return emit(primitive, tuple(convert(value, dtype) for value in values), spec)


def _comparison(primitive: str) -> Callable[[Operand, Operand], Value]:
    def compare(a: Operand, b: Operand) -> Value:
        x, y = as_value(a), as_value(b)
        dtype = common_dtype([x, y], demote=False)
        if not (fits(x, dtype) and fits(y, dtype)):
            dtype = promote_types(x.dtype, y.dtype)
        if dtype == FLOAT64 and x.dtype in INTEGERS and y.dtype in INTEGERS:
            # No dtype holds both uint64 and int64, but floats compare rightly if one is negative.
            unsigned = compare(cast(x, UINT64), cast(y, UINT64))
            signed = x if x.dtype.kind == "i" else y
            return where(signed < 0, compare(cast(x, dtype), cast(y, dtype)), unsigned)
        if (working := working_dtype([x, y], dtype)) != dtype:
            x, y = (_as_compared(value, dtype) if value.weak else value for value in (x, y))
        return _emit(primitive, [x, y], working, BOOL)

    return compare


def _as_compared(number: Value, half: np.dtype) -> Value:
    """Round a Python number to 16 bits, unless that would make it 0 or infinite.

    So a tensor that was filled with 0.3 equals 0.3, and yet 0 is less than 1e-8.
    """
    exact = cast(number, FLOAT32)
    rounded = cast(cast(exact, half), FLOAT32)
    return where(equal(rounded, 0) | equal(absolute(rounded), np.inf), exact, rounded)


def _rounding(primitive: str) -> Callable[[Operand], Value]:
    apply = _elementwise(primitive, _any)
    return lambda x: apply(x) if as_value(x).dtype in FLOATS else as_value(x)


negative = _elementwise("negative", _signed)
absolute = _elementwise("absolute", _any)
sign = _elementwise("sign", _signed)
relu = _elementwise("relu", _signed)
floor, ceil, rint = map(_rounding, ("floor", "ceil", "rint"))

sqrt = _elementwise("sqrt", _real)
cbrt = _elementwise("cbrt", _real)
exp = _elementwise("exp", _real)
expm1 = _elementwise("expm1", _real)
log = _elementwise("log", _real)
log1p = _elementwise("log1p", _real)
erf = _elementwise("erf", _real)
sigmoid = _elementwise("sigmoid", _real)
sin = _elementwise("sin", _real)
cos = _elementwise("cos", _real)
tan = _elementwise("tan", _real)
sinh = _elementwise("sinh", _real)
cosh = _elementwise("cosh", _real)
tanh = _elementwise("tanh", _real)
arcsin = _elementwise("arcsin", _real)
arccos = _elementwise("arccos", _real)
arctan = _elementwise("arctan", _real)
arcsinh = _elementwise("arcsinh", _real)
arccosh = _elementwise("arccosh", _real)
arctanh = _elementwise("arctanh", _real)
arctan2 = _elementwise("arctan2", _real)

add = _elementwise("add", _any)
subtract = _elementwise("subtract", _signed)
multiply = _elementwise("multiply", _any)
divide = _elementwise("divide", _quotient)
floor_divide = _elementwise("floor_divide", _number)  # An integer over 0 is 0, as in NumPy.
remainder = _elementwise("remainder", _number)  # The result has the divisor's sign.
fmod = _elementwise("fmod", _number)  # The result has the dividend's sign.
maximum = _elementwise("maximum", _any)
minimum = _elementwise("minimum", _any)
_power = _elementwise("power", _number)
# This is `x - peak` for `x <= peak`, but equal infinities make no NaN: inf gives 0, and -inf stays.
subtract_peak = _elementwise("subtract_peak", _real)

invert = _elementwise("invert", _bits)
bitwise_and = _elementwise("bitwise_and", _bits)
bitwise_or = _elementwise("bitwise_or", _bits)
bitwise_xor = _elementwise("bitwise_xor", _bits)
left_shift = _elementwise("left_shift", _integer)
right_shift = _elementwise("right_shift", _integer)

equal = _comparison("equal")
not_equal = _comparison("not_equal")
less = _comparison("less")
less_equal = _comparison("less_equal")


def power(base: Operand, exponent: Operand) -> Value:
    x, y = as_value(base), as_value(exponent)
    dtype = _number(common_dtype([x, y]))
    if y.weak and y.known is not None and y.known == 2 and y.dtype == INT64 and dtype == x.dtype:
        return x * x  # This is exact, and far cheaper than pow.
    if dtype in INTEGERS:
        y = guard(y, y >= 0, "an integer cannot be raised to the negative power {}")
    return _power(x, y)


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    x, y = promote(if_true, if_false)
    spec = checked_spec(x.dtype, common_shape(condition, x, y))
    return emit("where", (cast(condition, BOOL), x, y), spec)


def guard(
    x: Value,
    valid: Value,
    message: str,
    error: type[errors.Error] = errors.InvalidArgumentError,
    verbatim: bool = False,
) -> Value:
    """Return `x`, and make the run fail unless every element of `valid` is true.

    Unless `verbatim`, "{}" in the message stands for an offending element. Only a guard that a
    result depends on is checked.
    """
    operands = (x, broadcast_to(valid, x.shape))
    parts = (message,) if verbatim else derived(_around_blanks, message)
    result = emit("guard", operands, x.spec, message=parts, reason=error.reason)
    result.weak = x.weak
    return result


def _around_blanks(message: str) -> tuple[str, ...]:
    return tuple(message.split("{}"))


def copy(x: Value) -> Value:
    """Return a distinct value with the same contents, which has a gradient of its own."""
    return _alias("copy", x)


def stop_gradient(x: Value) -> Value:
    return _alias("stop_gradient", x)


def _alias(primitive: str, x: Value) -> Value:
    result = emit(primitive, (x,), x.spec)
    result.weak, result.label, result.known = x.weak, x.label, x.known
    return result
