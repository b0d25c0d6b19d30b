"""Values, which are the nodes of the compiler's graph of primitives.

A value is assigned once. It records its primitive and its operands, and has no contents unless it
was folded from constants or a segment has computed it. `emit` makes one in the current `Trace`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

import outboard_server.compiler.primitives as p
from outboard_kernels.extents import Extent, as_extent, holds
from outboard_kernels.program import SEVERAL, Shape, Spec
from outboard_protocol import wire
from outboard_protocol.errors import LimitError
from outboard_server.compiler.metering import Meter

# These primitives make a distinct value with their operand's contents. No kernel sees them.
ALIASES = frozenset({"copy", "stop_gradient", "absent_gradient"})

# These estimate the Python objects of a value, with its entries in scopes and gradients' tables.
_BYTES_PER_VALUE, _BYTES_PER_ITEM = 600, 16  # An item is an operand or an axis.
BYTES_PER_ARRAY = 160

_serials = itertools.count()


class Checked(Protocol):
    passed: Value  # This is true, and depends on all the checks so far.


class Trace(Protocol):
    """What values need of the lowering in progress. `Scope` implements it."""

    origin: str  # where the operator that is being lowered comes from
    autocast: np.dtype | None  # the dtype that float32 products round their operands to
    meter: Meter  # This counts each value for as long as it lives.

    @property
    def checks(self) -> Checked: ...

    def yield_point(self) -> None:
        """Raise if the work is cancelled, and let other users' work run if that is due."""

    def read(self, value: Value) -> np.ndarray: ...

    def next_draw(self) -> Value: ...

    def look_for_nan(self, value: Value, what: str) -> None: ...

    def note_gradient(self, targets: Sequence[Value], sources: Sequence[Value]) -> None: ...


current_trace: ContextVar[Trace] = ContextVar("current_trace")


class RandomStream(NamedTuple):
    """Names a random stream: the workspace's own, or that of a seeded operator."""

    seed: int | None = None
    occurrence: int = 0  # which of the graph's operators with this seed it is


class ForeignBlob(NamedTuple):
    """Names a blob of another workspace than the run's, which the run can only read."""

    workspace: str  # as "owner/name"
    name: str


BlobKey: TypeAlias = str | ForeignBlob
# A key is a register's number, a blob, or a random stream.
Key: TypeAlias = int | BlobKey | RandomStream


@dataclass(frozen=True, eq=False)
class Place:
    """Where a run holds a value's contents."""

    key: Key
    on_host: bool = False


class Value:
    """A tensor whose dtype and shape are known, and how it is computed from other values."""

    __slots__ = (
        "_meter",
        "_nbytes",
        "dtype",
        "follows_extents",
        "is_watched",
        "known",
        "label",
        "numbers",
        "operands",
        "origin",
        "params",
        "place",
        "primitive",
        "recomputed_in",
        "serial",
        "shape",
        "spec",
        "weak",
    )  # fmt: skip
    __array_ufunc__ = None  # This makes NumPy leave `np.float32(2) * value` to `__rmul__`.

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
        self.serial = next_serial()  # Sorting by this puts operands before their users.
        self.weak = wire.Weakness.NONE  # A weak number adopts the other operand's dtype.
        self.known: np.ndarray | None = None  # the contents, if they were folded from constants
        self.follows_extents = False  # whether it depends on extents, and else on constants alone
        self.numbers: np.ndarray | None = None  # such a value's contents, once they are folded
        self.place: Place | None = None  # set for an input, and once a segment has stored it
        self.label = ""  # the user's name for it, for error messages
        self.recomputed_in: tuple[int, ...] = ()  # the calls of `recompute` that made it
        # A gradient may be asked with respect to a watched value, or to one that it was folded
        # from. So whatever may yet be differentiated must use it, and not an equal of it.
        self.is_watched = False

    def __del__(self) -> None:
        self._meter.total -= self._nbytes

    def count(self, nbytes: int) -> None:
        """Charge the meter for host memory that will last as long as this value."""
        self._meter.take(nbytes)
        self._nbytes += nbytes

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_pending(self) -> bool:
        """Whether a program that needs this value has to compute it from its operands."""
        return self.place is None and self.known is None

    def read(self) -> np.ndarray:
        """Return the contents, for a shape or a branch that needs them. This may end a segment."""
        if self.known is not None:
            return self.known
        numbers = p.folded_numbers(self)
        return current_trace.get().read(self) if numbers is None else numbers.astype(self.dtype)

    def read_numbers(self) -> list[Any]:
        """Return the flat contents as `read` does, but as extents wherever they follow those."""
        numbers = p.folded_numbers(self)
        return (self.read() if numbers is None else numbers).reshape(-1).tolist()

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

    # `==` remains identity, so that values can be keys. `p.equal` compares elements.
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
    current_trace.get().yield_point()  # One operator may unroll into very many primitives.
    value = Value(primitive, operands, params, result)
    for operand in operands:
        if operand.known is None and not operand.follows_extents:
            return value
    value.is_watched = any(operand.is_watched for operand in operands)
    p.fold(value)
    return value


def emit_several(
    primitive: str, operands: tuple[Value, ...], results: Sequence[Spec], /, **params: Any
) -> list[Value]:
    """Apply a primitive that has several results. Its kernels get their specs as `results`."""
    current_trace.get().yield_point()
    return results_of(Value(primitive, operands, {**params, "results": tuple(results)}, SEVERAL))


def results_of(several: Value) -> list[Value]:
    specs = several.params["results"]
    return [Value("result", (several,), {"index": k}, spec) for k, spec in enumerate(specs)]


def constant(contents: Any, dtype: np.dtype | None = None) -> Value:
    """Return a value whose contents are known while lowering."""
    if holds(numbers := tuple(contents) if type(contents) is list else contents, Extent):
        value = p.constant_of_extents(numbers)
        return value if dtype is None else p.cast(value, dtype)
    try:
        with np.errstate(over="ignore"):
            array = np.asarray(contents, dtype)
    except OverflowError as error:  # An extent or an attribute is too large for the dtype.
        raise LimitError(str(error)) from None
    value = Value("constant", (), {}, Spec(array.dtype, array.shape))
    if array.flags.writeable:  # A graph's own constants are read-only, and metered with it.
        value.count(BYTES_PER_ARRAY + array.nbytes)
    value.known = array
    return value


def checked_spec(dtype: np.dtype, shape: Any) -> Spec:
    """Return a spec, or raise if its shape is malformed or exceeds the limits."""
    extents = tuple(map(as_extent, shape))
    wire.check_shape(extents)
    return Spec(dtype, extents)
