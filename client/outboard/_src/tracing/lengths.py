"""Lengths that vary from call to call, and that a trace's code can still use as it does ints.

Arithmetic on a `Length` gives another, and an operation takes one as a value of the graph. Any
other use gets the present number, and the trace then assumes that it will be the same again.
"""

from __future__ import annotations

import gc
import math
import numbers
import operator
import weakref
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from outboard._src.tracing import references, trees
from outboard._src.tracing.assumptions import Formula
from outboard._src.tracing.trace import Trace, current_trace

_MAX_TERMS = 64  # A longer expression is fixed, which bounds the recursion over it.
_MAX_VALUE = 2**63  # So is a result this large. The server refuses a graph that comes to have one.

_OPERATORS = {
    operator.add: "+",
    operator.sub: "-",
    operator.mul: "*",
    operator.mod: "%",
    operator.floordiv: "//",
    operator.truediv: "/",
    operator.pow: "**",
}
# These are the relations that hold if a comparison is false, and if it is true.
_RELATIONS = {
    operator.eq: ("!=", "=="),
    operator.ne: ("==", "!="),
    operator.lt: (">=", "<"),
    operator.le: (">", "<="),
    operator.gt: ("<=", ">"),
    operator.ge: ("<", ">="),
}
_Binary = Callable[[Any, Any], Any]


def read_shape(trace: Trace, name: str) -> tuple[Any, ...]:
    """Return a shape for the user's code, with a `Length` for each axis that has varied."""
    if not trace.is_in_scope(name):
        return trace.assume_spec(name).shape
    assumptions = trace.assumptions
    varies = assumptions.note_read(trace.specs.of(name).shape)
    lengths = lengths_of(trace, name, [axis for axis, flag in enumerate(varies) if not flag])
    if not assumptions.may_give_lengths:
        return tuple(map(plain, lengths))
    assumptions.has_given_lengths |= any(varies)
    return lengths


def lengths_of(trace: Trace, name: str, fixed: Collection[int] = ()) -> tuple[Any, ...]:
    """Return a shape with an int for each fixed axis, and a `Length` for each of the others."""
    shape, position = trace.assume_spec(name, fixed).shape, trace.arguments.get(name)

    def length(axis: int) -> Length:
        formula = None if position is None else lambda shapes: shapes[position][axis]
        return Length(trace, shape[axis], formula, "Length", [name], {"axis": axis})

    return tuple(extent if axis in fixed else length(axis) for axis, extent in enumerate(shape))


def is_varying(value: Any) -> bool:
    """Whether this is a `Length` of the trace in progress. One that outlives it is a number."""
    return type(value) is Length and value._trace is current_trace()


def plain(value: Any) -> Any:
    """Return a `Length` as its present number, which its trace then assumes, and else the value."""
    return value._fixed() if type(value) is Length else value


def recall(trace: Trace) -> bool:
    """Turn each `Length` that the ended code has stored into its number. Return whether any was."""
    made = trace.assumptions.made_lengths
    if not trace.assumptions.has_given_lengths or all(each() is None for each in made):
        return False
    gc.collect()  # Those in the code's own cycles of garbage have not been stored.
    if stored := [length for each in made if (length := each()) is not None]:
        references.replace_everywhere(stored, [length._value for length in stored])
    return bool(stored)


class Length:
    """An int that stands for the length of an axis, or an int or float that is computed from one.

    It is no subclass of int, since code in C would read that one's number unnoticed.
    """

    __slots__ = ("__weakref__", "_formula", "_name", "_node", "_terms", "_trace", "_value")

    def __init__(
        self,
        trace: Trace,
        value: float,
        formula: Formula | None,
        operator: str,
        operands: list[Any],
        attributes: dict[str, Any],
    ) -> None:
        """An operand is a tensor's name, a number or a `Length`."""
        self._trace = trace
        self._value = value
        self._formula = formula  # It has one if it depends only on the arguments' shapes.
        self._node = operator, operands, attributes
        self._name = ""  # The node joins the graph only when something needs it.
        self._terms: int = 1 + sum(x._terms for x in operands if type(x) is Length)
        trace.assumptions.made_lengths.append(weakref.ref(self))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Make `isinstance(length, int)` true."""
        return type(self._value)

    def _name_in(self, trace: Trace) -> str:
        if not (self._name and trace.is_in_scope(self._name)):
            operator, operands, attributes = self._node
            names = [_name_of(trace, operand) for operand in operands]
            (self._name,) = trace.add_node("outboard", operator, names, attributes)
        return self._name

    def _fixed(self) -> Any:
        if self._trace.is_open:
            if isinstance(self._value, int):
                self._trace.assumptions.is_narrow |= self._formula is None
                _assume(self._trace, operator.eq, self, self._value)
            else:
                for operand in self._node[1]:
                    plain(operand)
        return self._value

    def __neg__(self) -> Any:
        return _combine(operator.mul, self, -1)

    def __pos__(self) -> Length:
        return self

    def __abs__(self) -> Any:
        return self if _compare(operator.gt, self, 0) else _combine(operator.sub, 0, self)

    def __bool__(self) -> bool:
        return _compare(operator.ne, self, 0)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return operator.floordiv(self, other), operator.mod(self, other)

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __getattr__(self, name: str) -> Any:
        getattr(self._value, name)  # Asking for what a number lacks must not fix the length.
        return getattr(self._fixed(), name)

    def __reduce_ex__(self, _: Any) -> tuple[type, tuple[float]]:
        return type(self._value), (self._fixed(),)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._fixed(), dtype)

    # These two give NumPy a Python number, since an array of int64 would widen a float32 result.

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return _call_plainly(getattr(ufunc, method), args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _call_plainly(function, args, kwargs)


def _compare(relation: _Binary, a: Any, b: Any) -> Any:
    if not isinstance(b, numbers.Number):
        return NotImplemented
    trace, a, b = _in_one_trace(a, b)
    if trace and isinstance(a, int) and isinstance(b, int):
        return _assume(trace, relation, a, b)
    return relation(plain(a), plain(b))


def _assume(trace: Trace, relation: _Binary, a: Any, b: Any) -> bool:
    """Compare two integers, and have the trace assume the answer."""
    truth, names = relation(_present(a), _present(b)), [_name_of(trace, a), _name_of(trace, b)]
    trace.add_node("outboard", "Assume", names, {"relation": _RELATIONS[relation][truth]}, 0)
    if formula := _formula_of(relation, a, b):
        trace.assumptions.conditions.append(lambda shapes: formula(shapes) == truth)
    return truth


def _combine(operation: _Binary, a: Any, b: Any) -> Any:
    if not all(isinstance(x, numbers.Number | np.bool_) for x in (a, b)):
        return NotImplemented  # A tensor, an array or a list has its own rule.
    if operation is operator.pow and type(b) is int and 0 < b <= 3:
        return math.prod([a] * b)
    trace, a, b = _in_one_trace(a, b)
    if trace and operation in _OPERATORS and _is_safe(operation, a, b):
        value, formula = operation(_present(a), _present(b)), _formula_of(operation, a, b)
        result = Length(
            trace, value, formula, "Arithmetic", [a, b], {"operation": _OPERATORS[operation]}
        )
        if result._terms <= _MAX_TERMS and abs(value) < _MAX_VALUE:
            return result
    return operation(plain(a), plain(b))


def _in_one_trace(a: Any, b: Any) -> tuple[Trace | None, Any, Any]:
    """Return the trace if its graph can compute with the two, and them without older lengths."""
    a, b = (x if is_varying(x) else plain(x) for x in (a, b))
    others = [x for x in (a, b) if not is_varying(x)]
    fits = len(others) < 2 and all(type(x) in (int, float) and abs(x) < _MAX_VALUE for x in others)
    return current_trace() if fits else None, a, b


def _present(number: Any) -> Any:
    return number._value if type(number) is Length else number


def _name_of(trace: Trace, operand: Any) -> str:
    if isinstance(operand, str):
        trace.require_in_scope(operand)
        return operand
    return operand._name_in(trace) if type(operand) is Length else trace.literal(operand)


def _formula_of(operation: _Binary, a: Any, b: Any) -> Formula | None:
    def of(number: Any) -> Formula | None:
        return number._formula if type(number) is Length else lambda _: number

    left, right = of(a), of(b)
    return (lambda shapes: operation(left(shapes), right(shapes))) if left and right else None


def _is_safe(operation: _Binary, a: Any, b: Any) -> bool:
    """Whether Python would give a real number without raising. The trace then assumes so."""
    if operation is operator.pow:
        return type(b) is not Length and (isinstance(b, float) or b < 0) and a > 0
    return operation in (operator.add, operator.sub, operator.mul) or b != 0


def _call_plainly(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    def converted(value: Any) -> Any:
        return list(map(converted, value)) if isinstance(value, list) else plain(value)

    leaves, structure = trees.flatten((args, kwargs))
    args, kwargs = trees.unflatten(structure, map(converted, leaves))
    return function(*args, **kwargs)


def _attach_operators() -> None:
    def attach(name: str, method: Callable[..., Any]) -> None:
        setattr(Length, f"__{name.strip('_')}__", method)

    bitwise = (operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift)
    for each in (*_OPERATORS, *bitwise):
        attach(each.__name__, lambda a, b, each=each: _combine(each, a, b))
        attach(f"r{each.__name__}", lambda b, a, each=each: _combine(each, a, b))
    for each in _RELATIONS:
        attach(each.__name__, lambda a, b, each=each: _compare(each, a, b))
    conversions: tuple[Any, ...] = (
        int, float, complex, str, repr, format, hash, round, operator.index, operator.invert,
        math.floor, math.ceil, math.trunc,
    )  # fmt: skip
    for each in conversions:
        attach(each.__name__, lambda a, *rest, each=each: each(a._fixed(), *rest))


_attach_operators()
