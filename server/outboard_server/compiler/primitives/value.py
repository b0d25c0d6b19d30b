"""Values: the typed results of primitives, each assigned once."""

from __future__ import annotations

import itertools
import math
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

import outboard_server.compiler.primitives as p
from outboard_kernels.backend import GuardFailed
from outboard_kernels.cpu.kernels import kernel_for
from outboard_kernels.program import Instruction, Shape, Spec
from outboard_protocol import wire
from outboard_protocol.errors import LimitError
from outboard_server.compiler.metering import Meter

# Up to this size, what depends only on constants is computed at once, on the host.
_FOLDED_ELEMENTS = 1024

# Of Python objects: a value, its parts, and its entries in a scope's and a gradient's tables.
_BYTES_PER_VALUE, _BYTES_PER_ITEM = 600, 16  # An item is an operand or an axis.
_BYTES_PER_ARRAY = 160

_serials = itertools.count()


class Trace(Protocol):
    """The lowering in progress, as far as values need it."""

    origin: str  # of the operator that is being lowered
    autocast: np.dtype | None  # what its float32 products round their operands to
    meter: Meter  # counts each value for as long as it lives

    def yield_point(self) -> None:
        """Where long work may be stopped, or give others a turn."""

    def read(self, value: Value) -> np.ndarray: ...

    def next_draw(self) -> Value: ...

    def look_for_nan(self, value: Value, what: str) -> None: ...


current_trace: ContextVar[Trace] = ContextVar("current_trace")


class RandomStream(NamedTuple):
    """Names a random stream: the workspace's own, or that of a seeded operator."""

    seed: int | None = None
    occurrence: int = 0  # among a graph's operators with this seed


# A register's number, a blob's name, or a stream.
Key: TypeAlias = int | str | RandomStream


@dataclass(frozen=True, eq=False)
class Place:
    """Where a run holds a value's contents."""

    key: Key
    on_host: bool = False


class Value:
    """A tensor whose dtype and shape are known, and how it is computed from other values."""

    __slots__ = (
        *("primitive", "operands", "params", "spec", "dtype", "shape", "origin", "serial"),
        *("weak", "known", "place", "label", "_meter", "_nbytes"),
    )
    __array_ufunc__ = None  # so that `np.float32(2) * value` comes to us

    def __init__(
        self, primitive: str, operands: tuple[Value, ...], params: dict[str, Any], spec: Spec
    ) -> None:
        trace = current_trace.get()
        self._meter, self._nbytes = trace.meter, 0
        nbytes = _BYTES_PER_VALUE + _BYTES_PER_ITEM * (len(operands) + len(spec.shape))
        trace.meter.take(nbytes)
        self._nbytes = nbytes
        self.primitive = primitive
        self.operands = operands
        self.params = params
        self.spec = spec
        self.dtype: np.dtype = spec.dtype
        self.shape: Shape = spec.shape
        self.origin = trace.origin
        self.serial = next_serial()  # later than its operands', so it sorts a graph
        self.weak = wire.Weakness.NONE  # or it is a number that adopts the other operand's dtype
        self.known: np.ndarray | None = None  # its contents, if they depend on no input
        self.place: Place | None = None  # once it has been computed, or if it is an input
        self.label = ""  # the user's name for it

    def __del__(self) -> None:
        self._meter.total -= self._nbytes

    def count(self, nbytes: int) -> None:
        """Meter host memory that will last as long as this value."""
        self._meter.take(nbytes)
        self._nbytes += nbytes

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read(self) -> np.ndarray:
        """The contents, for an operator whose shapes or path depend on them. May end a segment."""
        return self.known if self.known is not None else current_trace.get().read(self)

    def __str__(self) -> str:
        return f"{self.spec} ({self.label})" if self.label else str(self.spec)

    def __bool__(self) -> bool:
        raise TypeError("a Value has no truth; compare with None, or read() it")

    def astype(self, dtype: np.dtype) -> Value:
        return p.cast(self, dtype)

    def reshape(self, *shape: int) -> Value:
        return p.reshape(self, shape)

    def transpose(self, *axes: int) -> Value:
        return p.transpose(self, axes)

    def sum(self, axis: p.Axes = None, keepdims: bool = False) -> Value:
        return p.reduce_sum(self, axis, keepdims)

    def mean(self, axis: p.Axes = None, keepdims: bool = False) -> Value:
        return p.reduce_mean(self, axis, keepdims)

    def max(self, axis: p.Axes = None, keepdims: bool = False) -> Value:
        return p.reduce_max(self, axis, keepdims)

    def min(self, axis: p.Axes = None, keepdims: bool = False) -> Value:
        return p.reduce_min(self, axis, keepdims)

    # Not ==, which stays identity so that values can be keys: use p.equal.
    # fmt: off
    def __neg__(self) -> Value: return p.negative(self)
    def __abs__(self) -> Value: return p.absolute(self)
    def __invert__(self) -> Value: return p.invert(self)
    def __add__(self, other: Operand) -> Value: return p.add(self, other)
    def __radd__(self, other: Operand) -> Value: return p.add(other, self)
    def __sub__(self, other: Operand) -> Value: return p.subtract(self, other)
    def __rsub__(self, other: Operand) -> Value: return p.subtract(other, self)
    def __mul__(self, other: Operand) -> Value: return p.multiply(self, other)
    def __rmul__(self, other: Operand) -> Value: return p.multiply(other, self)
    def __truediv__(self, other: Operand) -> Value: return p.divide(self, other)
    def __rtruediv__(self, other: Operand) -> Value: return p.divide(other, self)
    def __floordiv__(self, other: Operand) -> Value: return p.floor_divide(self, other)
    def __mod__(self, other: Operand) -> Value: return p.remainder(self, other)
    def __pow__(self, other: Operand) -> Value: return p.power(self, other)
    def __rpow__(self, other: Operand) -> Value: return p.power(other, self)
    def __matmul__(self, other: Value) -> Value: return p.matmul(self, other)
    def __and__(self, other: Operand) -> Value: return p.bitwise_and(self, other)
    def __or__(self, other: Operand) -> Value: return p.bitwise_or(self, other)
    def __xor__(self, other: Operand) -> Value: return p.bitwise_xor(self, other)
    def __lt__(self, other: Operand) -> Value: return p.less(self, other)
    def __le__(self, other: Operand) -> Value: return p.less_equal(self, other)
    def __gt__(self, other: Operand) -> Value: return p.less(other, self)
    def __ge__(self, other: Operand) -> Value: return p.less_equal(other, self)
    # fmt: on


Operand: TypeAlias = Value | float


def next_serial() -> int:
    return next(_serials)


def emit(primitive: str, operands: tuple[Value, ...], result: Spec, /, **params: Any) -> Value:
    """Apply a primitive whose operands the caller has checked, and fold it if it is constant."""
    current_trace.get().yield_point()  # one operator may unroll into very many primitives
    value = Value(primitive, operands, params, result)
    for operand in operands:
        if operand.known is None:
            return value
    if value.size <= _FOLDED_ELEMENTS:
        value.known = _fold(value, [operand.known for operand in operands])
    return value


def _fold(value: Value, contents: list[Any]) -> np.ndarray | None:
    if value.primitive in p.ALIASES:
        return contents[0]
    is_large = any(operand.size > _FOLDED_ELEMENTS for operand in value.operands)
    if is_large or "conv" in value.params:  # whose padding may be huge, and is not charged here
        return None
    value.count(_BYTES_PER_ARRAY + value.spec.nbytes)
    kernel = kernel_for(Instruction(value.primitive, (), tuple(value.params.items()), value.spec))
    try:
        with np.errstate(all="ignore"):
            return np.asarray(kernel(*contents))
    except GuardFailed:
        return None  # the run reports it, if the value is needed


def constant(contents: Any, dtype: np.dtype | None = None) -> Value:
    try:
        with np.errstate(over="ignore"):
            array = np.asarray(contents, dtype)
    except OverflowError as error:  # an extent or an attribute, too large for the operator's dtype
        raise LimitError(str(error)) from None
    value = Value("constant", (), {}, Spec(array.dtype, array.shape))
    if array.flags.writeable:  # A graph's own constants are read-only, and counted with the graph.
        value.count(_BYTES_PER_ARRAY + array.nbytes)
    value.known = array
    return value


def checked_spec(dtype: np.dtype, shape: Any) -> Spec:
    """A spec whose shape comes from the user, or could outgrow the limits."""
    extents = tuple(map(int, shape))
    wire.check_shape(extents)
    return Spec(dtype, extents)
