"""Numbers that differ between calls: float arguments, rates, and what `.item()` gives.

To PyTorch they are SymFloats and SymInts, which it hands to the device unread. Their arithmetic is
recorded. Whatever needs the plain number becomes a condition of the recording.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from outboard.torch._function.capture import Capture, Formula, cannot_follow
from outboard.torch._lazy import lines
from outboard.torch._lazy.record import node
from outboard.torch._lazy.values import Value

_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


def _differs(a: Value, b: Value) -> Value:
    return node("onnx.Not", node("onnx.Equal", a, b))


def _is_finite(x: Value) -> Value:
    return node("onnx.Less", node("onnx.Abs", x), math.inf)


# Each function has the server's operator, and its result's type unless that is its operands'.
_OPERATORS: dict[Any, tuple[Any, type | None]] = {
    operator.add: ("onnx.Add", None), operator.sub: ("onnx.Sub", None),
    operator.mul: ("onnx.Mul", None), operator.truediv: ("onnx.Div", float),
    operator.floordiv: ("outboard.FloorDivide", None), operator.mod: ("onnx.Mod", None),
    operator.pow: ("outboard.Power", None),
}  # fmt: skip
_COMPARISONS: dict[Any, tuple[Any, type | None]] = {
    operator.eq: ("onnx.Equal", bool), operator.ne: (_differs, bool),
    operator.lt: ("onnx.Less", bool), operator.le: ("onnx.LessOrEqual", bool),
    operator.gt: ("onnx.Greater", bool), operator.ge: ("onnx.GreaterOrEqual", bool),
}  # fmt: skip
_MATHS: dict[Any, tuple[Any, type | None]] = {
    math.sqrt: ("onnx.Sqrt", float), math.exp: ("onnx.Exp", float), math.log: ("onnx.Log", float),
    math.cos: ("onnx.Cos", float), math.sin: ("onnx.Sin", float),
    math.pow: ("outboard.Power", float), math.isnan: ("onnx.IsNaN", bool),
    math.isinf: ("onnx.IsInf", bool), math.isfinite: (_is_finite, bool),
}  # fmt: skip
_FUNCTIONS = _OPERATORS | _COMPARISONS | _MATHS | {
    operator.neg: ("onnx.Neg", None), abs: ("onnx.Abs", None), min: ("onnx.Min", None),
    max: ("onnx.Max", None),
}  # fmt: skip


class Symbol:
    """A symbolic number's `node`. It has a formula unless it is computed from a tensor."""

    def __init__(self, capture: Capture, kind: type, value: Value, formula: Formula | None) -> None:
        self.capture, self.kind, self.value, self.formula = capture, kind, value, formula
        self.line = lines.current()
        capture.numbers.add(self)

    def plain(self, *_: object) -> Any:
        self.require_capture()
        if self.formula:
            return self.capture.assume(self.formula)
        return self.capture.contents(self.value).item()

    def require_capture(self) -> None:
        if not self.capture.is_active:
            raise cannot_follow("keep a number for later; return it instead", self.line)

    # PyTorch's C++ calls all of the following.

    guard_float = guard_int = int_ = maybe_as_int = plain

    def is_float(self) -> bool:
        return self.kind is float

    def is_int(self) -> bool:
        return self.kind is int

    def is_bool(self) -> bool:
        return self.kind is bool

    def is_symbolic(self) -> bool:
        return True

    has_hint = is_symbolic

    def is_constant(self) -> bool:
        return False

    is_nested_int = is_constant

    def constant_int(self) -> None:
        return None

    nested_int = constant_int

    def clone(self) -> Symbol:
        return self

    def _graph_repr(self) -> str:
        return repr(number(self))

    str = _graph_repr


class _Number:
    """Python's operators, for both kinds of number."""

    node: Symbol

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """With this, `isinstance` in the step takes the number for the one that it stands for."""
        return self.node.kind if self.node.capture.is_active else type(self)

    def __bool__(self) -> bool:
        return bool(apply(operator.ne, self, 0))

    def __float__(self) -> float:
        return float(self.node.plain())

    def __int__(self) -> int:
        return int(self.node.plain())

    __trunc__ = __int__

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.node.plain(), digits)

    def __floor__(self) -> Any:
        return math.floor(self.node.plain())

    def __ceil__(self) -> Any:
        return math.ceil(self.node.plain())

    def __hash__(self) -> int:
        return hash(self.node.plain())

    def __pos__(self) -> Any:
        return self

    def __neg__(self) -> Any:
        return apply(operator.neg, self)

    def __abs__(self) -> Any:
        return apply(abs, self)

    def __sym_min__(self, other: Any) -> Any:
        return apply(min, self, other)

    def __sym_max__(self, other: Any) -> Any:
        return apply(max, self, other)

    def __format__(self, spec: str) -> str:
        if not self.node.capture.is_active:
            return f"<a number of the recorded step at {self.node.line}>"
        return self.node.capture.printing(lambda: format(self.node.plain(), spec))

    def __repr__(self) -> str:
        return format(self)


def _method(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: _Number, other: Any) -> Any:
        if not isinstance(other, int | float | torch.SymInt | torch.SymFloat):
            return NotImplemented
        return apply(function, other, self) if is_reflected else apply(function, self, other)

    return method


for _function in _OPERATORS | _COMPARISONS:
    setattr(_Number, f"__{_function.__name__}__", _method(_function))
for _function in _OPERATORS:
    setattr(_Number, f"__r{_function.__name__}__", _method(_function, is_reflected=True))
for _function in _MATHS:  # NumPy's functions call these.
    setattr(_Number, _function.__name__, lambda x, function=_function: apply(function, x))


class Float(_Number, torch.SymFloat):
    pass


class Int(_Number, torch.SymInt):
    def __index__(self) -> int:
        return int(self)


def number(symbol: Symbol) -> Any:
    """Return what the step's code gets for a symbol. A truth is needed plain at once."""
    if symbol.kind is bool:
        return symbol.plain()
    return Float(symbol) if symbol.kind is float else Int(symbol)


def symbol_of(x: Any) -> Symbol | None:
    is_ours = isinstance(x, torch.SymFloat | torch.SymInt) and isinstance(x.node, Symbol)
    return x.node if is_ours else None


def of_scalar(capture: Capture, value: Value, dtype: torch.dtype) -> Any:
    """Return the number in a tensor of one element."""
    kind = bool if dtype == torch.bool else float if dtype.is_floating_point else int
    scalar = node("onnx.Cast", node("onnx.Reshape", value, torch.Size()), to=_DTYPES[kind])
    return number(Symbol(capture, kind, scalar, None))


def apply(function: Callable[..., Any], *operands: Any) -> Any:
    """Record a function of numbers, of which at least one is symbolic."""
    terms = [symbol_of(x) or (float(x) if isinstance(x, float) else int(x)) for x in operands]
    symbols = [term for term in terms if isinstance(term, Symbol)]
    for symbol in symbols:
        symbol.require_capture()
    capture = symbols[0].capture
    key = function, *[term if isinstance(term, Symbol) else repr(term) for term in terms]
    if key not in capture.symbols:
        formula = _formula(function, terms) if all(x.formula for x in symbols) else None
        capture.symbols[key] = Symbol(capture, *_recorded(function, terms), formula)
    return number(capture.symbols[key])


def _recorded(function: Callable[..., Any], terms: Sequence[Any]) -> tuple[type, Value]:
    operation, result = _FUNCTIONS[function]
    kinds = [term.kind if isinstance(term, Symbol) else type(term) for term in terms]
    is_root = function is operator.pow and not (type(terms[1]) is int and terms[1] >= 0)
    kind = float if float in (*kinds, result) or function in _MATHS or is_root else int
    inputs = [
        node("onnx.Cast", term.value, to=_DTYPES[kind]) if isinstance(term, Symbol) else kind(term)
        for term in terms
    ]
    return result or kind, operation(*inputs) if callable(operation) else node(operation, *inputs)


def _formula(function: Callable[..., Any], terms: Sequence[Any]) -> Formula:
    parts = [term.formula if isinstance(term, Symbol) else term for term in terms]
    return lambda inputs: function(*[part(inputs) if callable(part) else part for part in parts])


def install(capture: Capture) -> None:
    """Let the common functions of `math` take symbolic numbers, as optimizers need them to."""

    def call(function: Callable[..., Any], /, *operands: Any) -> Any:
        has_base = function.__name__ == "log" and len(operands) > 1
        is_symbolic = any(map(symbol_of, operands)) and not has_base
        return apply(function, *operands) if is_symbolic else function(*operands)

    for function in _MATHS:
        capture.wrap(math, function.__name__, call)
