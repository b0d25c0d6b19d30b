"""Extents: numbers that stand for lengths which may differ from call to call.

Code that is given extents in place of ints runs just as it would on their present values. Meanwhile
a `Tape` records the arithmetic that it does with them, and each thing that it learns about them,
such as the outcome of a comparison. The code's result then holds for any other lengths of which the
same things are true, and replaying the tape both tells whether they are and gives the new numbers.

An extent is no int, so nothing can read its value unnoticed. Whatever needs the plain number, such
as `range` or NumPy, *pins* the extent: the tape then accepts no other value for it.

Two guesses keep a tape short, and a replay checks both. Extents with equal values are one and the
same, so all the layers of a network share theirs. And no extent is 0 or 1: a result that is, as the
outcome of every comparison is, becomes a plain number. Neither guess suits a number such as a
count of thread blocks, which is often 1 or equal to another by chance. It comes from a function
that is `opaque`.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar, cast

import numpy as np

# A longer tape, as of a loop that counts up to an extent, is slow to replay and unlikely to hold.
_MAX_ENTRIES = 4096
_BARRED = {"extent": (0, 1), "any": ()}  # the values that these two rules refuse

_Function = TypeVar("_Function", bound=Callable[..., Any])

# The functions that a recording from another process may name.
FUNCTIONS: dict[str, Callable[..., Any]] = {}


class Entry(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[int, ...]  # These and the result are slots.
    result: int
    # The result must equal the value that its slot has already, or be neither 0 nor 1, or be any.
    rule: Literal["equal", "extent", "any"]


class Recording(NamedTuple):
    """What a tape had recorded at one time."""

    entries: tuple[Entry, ...]
    values: tuple[Any, ...]  # by slot

    def replay(self, lengths: Sequence[Any]) -> list[Any] | None:
        """Return each slot's value for other lengths, or None if the recording does not hold."""
        values = [*lengths, *self.values[len(lengths) :]]
        try:
            for function, operands, result, rule in self.entries:
                value = function(*[values[slot] for slot in operands])
                if value != values[result] if rule == "equal" else value in _BARRED[rule]:
                    return None
                values[result] = value
        except ArithmeticError:
            return None
        return values


class Tape:
    """Records what is done with the extents in `lengths`, and with those derived from them."""

    def __init__(self, lengths: Sequence[Any]) -> None:
        self.sizes: list[Any] = list(lengths)  # each slot's present value
        self._entries: list[Entry] = []
        self._constants: dict[Any, int] = {}  # the slot of each plain number
        self._variables: dict[Any, Extent] = {}  # the extent that has each value
        self._opaque: set[int] = set()  # the slots about which nothing is guessed
        self._results: dict[Hashable, Any] = {}  # what each recorded entry gives

    def length(self, index: int) -> Any:
        """Return the extent for one of the lengths."""
        return self._record(_same, (index,), False)

    def apply(self, function: Callable[..., Any], *operands: Any, opaque: bool = False) -> Any:
        if len(self._entries) >= _MAX_ENTRIES:
            return function(*map(present, operands))
        slots = [x.slot if type(x) is Extent else self._constant(x) for x in operands]
        return self._record(function, tuple(slots), opaque)

    def recording(self) -> Recording | None:
        """Return what has been recorded so far, or None if the tape has run out."""
        is_whole = len(self._entries) < _MAX_ENTRIES
        return Recording(tuple(self._entries), tuple(self.sizes)) if is_whole else None

    def _record(self, function: Callable[..., Any], operands: tuple[int, ...], opaque: bool) -> Any:
        if (result := self._results.get((function, operands))) is None:
            opaque = opaque or not self._opaque.isdisjoint(operands)
            value = function(*[self.sizes[operand] for operand in operands])
            key = type(value), value
            if type(value) is bool if opaque else value in (0, 1):
                result, entry = value, Entry(function, operands, self._constant(value), "equal")
            elif not opaque and key in self._variables:
                result = self._variables[key]
                entry = Entry(function, operands, result.slot, "equal")
            else:
                result = Extent(self, len(self.sizes), value)
                entry = Entry(function, operands, result.slot, "any" if opaque else "extent")
                self.sizes.append(value)
                if opaque:
                    self._opaque.add(result.slot)
                else:
                    self._variables[key] = result
            self._entries.append(entry)
            self._results[function, operands] = result
        return result

    def _constant(self, number: Any) -> int:
        slot = self._constants.setdefault((type(number), number), len(self.sizes))
        if slot == len(self.sizes):
            self.sizes.append(number)
        return slot


def _named(function: _Function) -> _Function:
    assert FUNCTIONS.setdefault(function.__qualname__, function) is function
    return function


@_named
def _same(value: Any) -> Any:
    return value


def _unary(function: Callable[[Any], Any]) -> Callable[["Extent"], Any]:
    _named(function)
    return lambda self: self.tape.apply(function, self)


def _forward(function: Callable[[Any, Any], Any]) -> Callable[["Extent", Any], Any]:
    _named(function)

    def method(self: "Extent", other: Any) -> Any:
        return self.tape.apply(function, self, other) if type(other) in _NUMBERS else NotImplemented

    return method


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[["Extent", Any], Any]:
    def method(self: "Extent", other: Any) -> Any:
        return self.tape.apply(function, other, self) if type(other) in _NUMBERS else NotImplemented

    return method


def _pinning(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: function(pinned(self), *args, **kwargs)


class Extent:
    """A length, or something that is derived from lengths."""

    __slots__ = ("present", "slot", "tape")

    def __init__(self, tape: Tape, slot: int, present: Any) -> None:
        self.tape = tape
        self.slot = slot
        self.present = present  # its value for the lengths that the tape began with

    __add__, __radd__ = _forward(operator.add), _reflected(operator.add)
    __sub__, __rsub__ = _forward(operator.sub), _reflected(operator.sub)
    __mul__, __rmul__ = _forward(operator.mul), _reflected(operator.mul)
    __truediv__, __rtruediv__ = _forward(operator.truediv), _reflected(operator.truediv)
    __floordiv__, __rfloordiv__ = _forward(operator.floordiv), _reflected(operator.floordiv)
    __mod__, __rmod__ = _forward(operator.mod), _reflected(operator.mod)
    __pow__, __rpow__ = _forward(operator.pow), _reflected(operator.pow)
    __and__, __rand__ = _forward(operator.and_), _reflected(operator.and_)
    __lshift__, __rlshift__ = _forward(operator.lshift), _reflected(operator.lshift)
    __rshift__, __rrshift__ = _forward(operator.rshift), _reflected(operator.rshift)
    __eq__, __ne__ = _forward(operator.eq), _forward(operator.ne)
    __lt__, __le__ = _forward(operator.lt), _forward(operator.le)
    __gt__, __ge__ = _forward(operator.gt), _forward(operator.ge)
    __neg__, __abs__ = _unary(operator.neg), _unary(operator.abs)
    __bool__, bit_length = _unary(operator.truth), _unary(int.bit_length)

    __index__, __int__, __float__ = _pinning(operator.index), _pinning(int), _pinning(float)
    __repr__, __format__, __round__ = _pinning(repr), _pinning(format), _pinning(round)
    __array__ = _pinning(np.array)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __hash__(self) -> int:
        """Hash as the present value does, so that a lookup finds what it would find for that.

        A lookup that finds nothing is not recorded. A table of extents may therefore save work, but
        must not decide a result.
        """
        return hash(self.present)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*map(pinned, inputs), **options)


_NUMBERS = frozenset({bool, int, float, Extent})


def derived(function: Callable[..., Any], *operands: Any) -> Any:
    """Return `function(*operands)`, as an extent if any operand is one.

    The function must be pure. Its other operands and its result may be anything hashable.
    """
    tape = next((x.tape for x in operands if type(x) is Extent), None)
    return function(*operands) if tape is None else tape.apply(function, *operands)


def opaque(function: _Function) -> _Function:
    """Make a pure function of numbers one entry of a tape, which learns nothing from within it.

    If it returns a bool, the tape checks that. Any other result is an extent that may take any
    value, as may all that is computed from it.
    """
    _named(function)

    @functools.wraps(function)
    def call(*operands: Any) -> Any:
        for operand in operands:
            if type(operand) is Extent:
                return operand.tape.apply(function, *operands, opaque=True)
        return function(*operands)

    return cast(_Function, call)


def pinned(number: Any) -> Any:
    """Return an extent's plain value, which its tape will insist on, and anything else as it is."""
    if type(number) is Extent:
        number.tape.apply(operator.eq, number, number.present)
    return present(number)


def as_extent(number: Any) -> Any:
    """Return `int(number)`, but leave an extent that is a whole number as it is."""
    return number if type(number) is Extent and type(number.present) is int else int(number)


def present(number: Any) -> Any:
    """Return an extent's value without pinning it, for a use that decides no result."""
    return number.present if type(number) is Extent else number


def leaves(tree: Any, kind: type) -> list[Any]:
    """Return the leaves of this type in nested tuples."""
    if isinstance(tree, tuple):
        return [leaf for branch in tree for leaf in leaves(branch, kind)]
    return [tree] if type(tree) is kind else []


def holds(tree: Any, kind: type) -> bool:
    """Return whether nested tuples have a leaf of this type."""
    if isinstance(tree, tuple):
        return any(holds(branch, kind) for branch in tree)
    return type(tree) is kind


def replaced(tree: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """Return nested tuples, named ones too, with `replace(leaf)` for each leaf of this type."""
    if not isinstance(tree, tuple):
        return replace(tree) if type(tree) is kind else tree
    return tuple.__new__(type(tree), [replaced(branch, kind, replace) for branch in tree])
