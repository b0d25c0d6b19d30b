"""The rules for which dtype and shape operands combine to.

They are NumPy's, except that a result is float64 only if an operand is a float64 tensor, or an
np.float64 that meets no float tensor. A *weak* value is a number that adopts its partner's dtype.
"""

import functools
from collections.abc import Sequence

import numpy as np

import outboard_server.compiler.primitives as p
from outboard_kernels import dtypes
from outboard_kernels.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, HALVES, INT64, INTEGERS, UINT64
from outboard_kernels.extents import Extent
from outboard_kernels.program import Shape, Spec
from outboard_protocol.errors import DtypeError, ShapeError
from outboard_protocol.wire import Weakness
from outboard_server.compiler.primitives.value import Operand, Value, constant, emit


def as_value(operand: Operand) -> Value:
    """Return a value as it is, and a Python number as a weak constant."""
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, bool | np.bool_):
        return constant(operand, BOOL)
    if isinstance(operand, Extent):
        value = constant(operand)
    elif isinstance(operand, int | np.integer):
        value = constant(operand, INT64 if operand < 2**63 else UINT64)
    else:
        value = constant(operand, FLOAT64)
    value.weak = Weakness.PYTHON
    return value


def strong(operand: Operand) -> Value:
    """Return a value that is not weak. A Python float becomes float32."""
    value = as_value(operand)
    is_python_float = value.weak is Weakness.PYTHON and value.dtype == FLOAT64
    return cast(value, FLOAT32 if is_python_float else value.dtype)


def joint_weakness(values: Sequence[Value]) -> Weakness:
    """Return a result's weakness: none unless all operands are weak, and np.float64 prevails."""
    weaknesses = [value.weak for value in values]
    return max(weaknesses) if all(weaknesses) else Weakness.NONE


def cast(x: Value, dtype: np.dtype) -> Value:
    """Convert elements. Floats saturate an integer dtype, and NaN becomes 0."""
    if x.dtype != dtype:
        return emit("cast", (x,), Spec(dtype, x.shape), dtype=dtype)
    return emit("copy", (x,), x.spec) if x.weak else x


@functools.cache
def promote_types(a: np.dtype, b: np.dtype) -> np.dtype:
    """Apply NumPy's rule, extended so that bfloat16 meets other dtypes as float16 does."""
    if dtypes.BFLOAT16 not in (a, b) or a == b:
        return np.promote_types(a, b)
    other = b if a == dtypes.BFLOAT16 else a
    return dtypes.BFLOAT16 if other.itemsize == 1 else np.promote_types(FLOAT32, other)


def common_dtype(values: Sequence[Value], *, demote: bool = True) -> np.dtype:
    """Return the dtype that values promote to. `demote` allows float64 only if one has it."""
    typed = [value.dtype for value in values if not value.weak]
    has_weak_float = any(value.weak and value.dtype == FLOAT64 for value in values)
    if not typed:  # Arithmetic on Python numbers alone follows Python.
        return FLOAT64 if has_weak_float else INT64
    dtype = functools.reduce(promote_types, typed)
    if has_weak_float and dtype not in FLOATS:
        if any(value.weak is Weakness.FLOAT64 for value in values):
            return FLOAT64
        dtype = FLOAT64
    elif dtype == BOOL and len(typed) < len(values):
        dtype = INT64
    return FLOAT32 if demote and dtype == FLOAT64 and FLOAT64 not in typed else dtype


def working_dtype(values: Sequence[Value], dtype: np.dtype) -> np.dtype:
    """Return the dtype in which to combine values whose common dtype is `dtype`.

    It differs only where a Python number would have to be rounded to 16 bits, which turns 65536
    into infinity and 1e-8 into 0. The work is then done in float32, and only its result rounded.
    """
    if dtype in HALVES and any(value.weak and not _is_exact(value, dtype) for value in values):
        return FLOAT32
    return dtype


def _is_exact(number: Value, dtype: np.dtype) -> bool:
    if number.known is None:
        return False
    with np.errstate(over="ignore"):
        return float(number.known.astype(dtype)) == float(number.known)


def convert(value: Value, dtype: np.dtype) -> Value:
    """Cast an operand to the common dtype, refusing a Python integer that would wrap around."""
    if not fits(value, dtype):
        message = f"the Python integer {{}} is out of range for {dtype}"
        if value.known is not None:
            raise DtypeError(message.format(value.known))
        valid = (value >= dtypes.lowest(dtype)) & (value <= min(dtypes.highest(dtype), 2**63 - 1))
        value = p.guard(value, valid, message, DtypeError)
    return value if value.dtype == dtype else cast(value, dtype)


def fits(value: Value, dtype: np.dtype) -> bool:
    """Return False for a Python integer that `dtype` is not known to hold, and else True."""
    if not value.weak or value.dtype == dtype or not {value.dtype, dtype} <= INTEGERS:
        return True
    known = value.known
    return known is not None and dtypes.lowest(dtype) <= known.item() <= dtypes.highest(dtype)


def promote(*operands: Operand) -> list[Value]:
    """Return the operands in their common dtype, none of them weak."""
    values = [as_value(operand) for operand in operands]
    if joint_weakness(values) is Weakness.PYTHON:
        values = [strong(value) for value in values]
    dtype = common_dtype(values)
    return [cast(convert(value, dtype), dtype) for value in values]


def floating(x: Value) -> Value:
    """Convert integers and bools to float32, and leave floats as they are."""
    return x if x.dtype in FLOATS else cast(x, FLOAT32)


def widened(x: Value) -> Value:
    """Convert to a float of at least 32 bits, for a computation of several steps."""
    return cast(x, FLOAT64 if x.dtype == FLOAT64 else FLOAT32)


def widened_exactly(x: Value) -> Value:
    """Convert as `widened` does, but to float64 for integers that float32 cannot hold."""
    return cast(x, FLOAT64) if x.dtype in INTEGERS and x.dtype.itemsize >= 4 else widened(x)


def accumulating(x: Value) -> Value:
    """Convert 16-bit floats to float32 for a sum, and leave other dtypes as they are."""
    return widened(x) if x.dtype in HALVES else x


def averaging(x: Value) -> Value:
    """Widen as `accumulating` does, and integers to 64 bits, so that a mean's sum fits."""
    return x.astype(INT64) if x.dtype.kind in "biu" and x.dtype.itemsize < 8 else accumulating(x)


def common_shape(*values: Value) -> Shape:
    shapes = {value.shape for value in values} - {()}
    if len(shapes) <= 1:
        return shapes.pop() if shapes else ()
    shape = broadcast_shapes(*shapes)
    if shape is None:
        raise ShapeError(f"cannot broadcast {' with '.join(map(str, values))}")
    return shape


def broadcast_shapes(*shapes: Shape) -> Shape | None:
    rank = max(map(len, shapes), default=0)
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    extents = [set(column) - {1} or {1} for column in columns]
    return None if any(len(choices) > 1 for choices in extents) else tuple(map(min, extents))


def require_dtype(x: Value, allowed: frozenset[np.dtype] | set[np.dtype], needed: str) -> None:
    if x.dtype not in allowed:
        raise DtypeError(f"needs {needed}, and got {x}")
