"""Guards: checks that a Python value which a trace has built into its graph still holds."""

import contextlib
import enum
import numbers
import operator
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

MISSING = object()  # the value of a variable, attribute or item that does not exist
MAX_ITEMS = 1024  # Comparing more at every call would cost more than a small step does.

_PLAIN = (numbers.Number, np.generic, str, bytes, range, enum.Enum, types.NoneType)


def value_of(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except Exception:  # A class's own __getattr__ may report an absent value in any way.
        return MISSING


class Guard:
    """Watches one variable, attribute or item. `name` is the expression that the user wrote."""

    __slots__ = ("__weakref__", "_read", "_reference", "_seen", "name")

    def __init__(self, name: str, read: Callable[[], Any]) -> None:
        self.name = name
        self._read = read
        self.renew()

    def renew(self) -> None:
        """Accept the present value. An object is not kept alive: it may own this very trace."""
        value = value_of(self._read)
        is_weak = type(value).__weakrefoffset__ and not isinstance(value, _PLAIN)
        self._reference: weakref.ref[Any] | None = weakref.ref(value) if is_weak else None
        self._seen: Any = None if is_weak else value

    def may_hold_again(self) -> bool:
        """Whether the old value may return. A flag's often does, and a replaced array seldom."""
        is_plain = not self._reference and isinstance(self._seen, _PLAIN)
        return is_plain or self._seen is MISSING or self.holds()

    def holds(self) -> bool:
        try:
            value = self._read()
        except ReferenceError:  # The owner is gone, so the guard that led to the owner decides.
            return True
        except Exception:
            value = MISSING
        if self._reference:
            return value is self._reference() and value is not None
        return value is self._seen or is_same(value, self._seen)


class ContentsGuard(Guard):
    """Watches the contents of a list, a dict, a set or an array."""

    __slots__ = ()

    def __init__(self, name: str, container: Any) -> None:
        super().__init__(name, lambda: _contents(container))


def _contents(container: Any) -> Any:
    if isinstance(container, np.ndarray):
        return container.shape, container.tobytes()
    if len(container) > MAX_ITEMS:
        return len(container)
    return (*container, *container.values()) if isinstance(container, dict) else tuple(container)


def is_same(a: Any, b: Any) -> bool:
    """Compare strictly, since 1, 1.0 and True make different graphs, as do 0.0 and -0.0."""
    if type(a) is not type(b):
        return False
    if isinstance(a, tuple):
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(is_same, a, b)))
    if isinstance(a, float | np.floating) and not (a and a == b):
        return repr(a) == repr(b)
    return a is b or (isinstance(a, _PLAIN) and bool(a == b))


_written: weakref.WeakKeyDictionary[Guard, Hashable] = weakref.WeakKeyDictionary()
_written_lock = threading.Lock()


def note_written(guard: Guard, place: Hashable) -> None:
    """Record that the guard's own trace writes the guarded place, as it does a call counter."""
    with _written_lock:
        _written[guard] = place


@contextlib.contextmanager
def tracing() -> Iterator[set[Hashable]]:
    """Yield a set, to which the caller adds the places that its trace writes.

    Other traces that write them too accept the new values. Two that count in one variable would
    otherwise outdate each other for ever. Any other change breaks a guard as usual.
    """
    with _written_lock:
        written = list(_written.items())
    intact = [(guard, place) for guard, place in written if guard.holds()]
    places: set[Hashable] = set()
    yield places
    for guard, place in intact:
        if place in places:
            guard.renew()
