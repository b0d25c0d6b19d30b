"""Guards what a traced function has read from globals, closures and objects such as `self`.

A recording tells which functions ran and on which objects; their bytecode tells what they read.
That settles `config.lr` and `self.lr`, but not `block.lr` in a loop, nor `choose().lr`. So the
search keeps two sets: the *loose lookups*, whose owner is not known, and the *loose values*, which
the code has passed, stored or iterated over. Any of those lookups may have been made on any of
those values, and each such pair is guarded. A guard too many costs a trace at worst.
"""

import contextlib
import dataclasses
import importlib.util
import inspect
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from types import CellType, FunctionType, MethodType, NoneType
from typing import Any, NamedTuple

import numpy as np

from outboard._src.tensor import TracedTensor
from outboard._src.trace_cache import bytecode, places
from outboard._src.trace_cache.bytecode import ANY_ITEM, EACH_FIELD, Lookup, Scope, Use
from outboard._src.trace_cache.frames import Binding, Executed, Recording, closure_of
from outboard._src.trace_cache.places import Place
from outboard._src.trace_cache.user_code import UserCode
from outboard._src.tracing import guards
from outboard._src.tracing.guards import MAX_ITEMS, MISSING, ContentsGuard, Guard

_CONTAINERS = (list, dict, set, tuple, deque)
_WITH_CONTENTS = (*_CONTAINERS, np.ndarray)
_WITHOUT_STATE = (TracedTensor, int, float, str, bytes, NoneType, np.generic, np.dtype)
_MAX_NESTED_ITEMS = 8 * MAX_ITEMS  # in a container and all those within it
_MAX_NAME = 200  # Without this, the names along a linked list would grow without end.


class Read(NamedTuple):
    """A place whose value the code may have used, for more than to update it."""

    owner: Any
    lookup: Lookup
    guard: Guard
    is_written: bool  # The code may have changed it too.


@dataclasses.dataclass
class Findings:
    guards: list[Guard] = dataclasses.field(default_factory=list)
    # These two are by the identity of their places. A write has its name and what it has left.
    reads: dict[Hashable, Read] = dataclasses.field(default_factory=dict)
    writes: dict[Hashable, tuple[str, Any]] = dataclasses.field(default_factory=dict)
    updates: set[Hashable] = dataclasses.field(default_factory=set)  # those writes like `n += 1`
    # The code may have called these or their methods. Each has its name.
    called: list[tuple[str, Any]] = dataclasses.field(default_factory=list)
    # Whether the code might act otherwise on a `Length` than on an int, or must not be run twice.
    needs_ints: bool = False


@contextlib.contextmanager
def guarded(function: Callable[..., Any], any_size: bool = False) -> Iterator[Findings]:
    """Call the function within this block. The findings are filled in when the block ends.

    With `any_size`, even a large array is compared at each call.
    """
    found = Findings()
    user_code = UserCode(function)
    recording = Recording(user_code)
    with guards.tracing() as written:
        with recording.active():
            yield found
        search = _Search(user_code, recording, found, any_size)
        search.run()
        written |= search.written
    for place, guard in search.guards.items():
        if guard.holds():  # One that fails already reads a value that is made anew each time.
            found.guards.append(guard)
            if place in written:
                guards.note_written(guard, place)
            if place in search.used:
                owner, lookup = search.used[place]
                has_new_items = lookup.is_item and (id(owner), ANY_ITEM) in found.writes
                is_written = has_new_items or place in found.writes
                found.reads[place] = Read(owner, lookup, guard, is_written)


class _Search:
    def __init__(
        self, user_code: UserCode, recording: Recording, found: Findings, any_size: bool
    ) -> None:
        self.guards: dict[Hashable, Guard] = {}  # by the identity of their places
        self.used: dict[Hashable, tuple[Any, Lookup]] = {}
        self.written: set[Hashable] = set()  # whatever they held before
        self._found = found
        self._any_size = any_size
        self._user_code = user_code
        self._recording = recording
        self._has_unseen_calls = any(f.has_unseen_calls for f in recording.functions.values())
        self._taken_apart: set[int] = set()  # dataclasses, by id
        self._owners: list[Any] = []  # These stay alive, since the identities contain their ids.
        self._loose_lookups: dict[Use, None] = {}  # a set in a repeatable order
        self._loose_values: dict[int, Any] = {}
        self._unpaired: deque[tuple[Any, str]] = deque()

    def run(self) -> None:
        for executed in self._recording.functions.values():
            self._found.needs_ints |= bytecode.may_tell_types(executed.code)
            for use in bytecode.uses_in(executed.code):
                self._from_code(executed, use)
        for binding in self._recording.bindings.values():
            for use in binding.uses:
                self._from_call(binding, use)
        for use in self._recording.of_temporaries:  # A temporary may copy or wrap another value.
            if not use.is_write:
                self._loosen_lookups(use)
        while self._unpaired:
            self._pair(*self._unpaired.popleft())

    def _from_code(self, executed: Executed, use: Use) -> None:
        if use.scope is Scope.GLOBAL:
            self._follow_variable(places.of_item(executed.module_globals, use.variable), use)
        elif use.scope is Scope.MODULE:
            with contextlib.suppress(ImportError):  # The import may never have run.
                name = importlib.util.resolve_name(
                    use.variable, executed.module_globals.get("__package__")
                )
                self._follow(sys.modules.get(name), name, use)
        elif not use.is_write and (use.scope is Scope.LOCAL or executed.has_unseen_calls):
            self._loosen_lookups(use)

    def _from_call(self, binding: Binding, use: Use) -> None:
        if type(binding.value) is not CellType:
            self._follow(binding.value, use.variable, use)
            is_named = use.lookups and ANY_ITEM not in use.lookups
            if use.is_write and use.scope is Scope.LOCAL and is_named:
                self._loosen_lookups(use)  # `for layer in layers: layer.training = True`
        elif not binding.is_new_cell:
            self._follow_variable(places.of_cell(binding.value), use)
        elif not use.is_write:
            self._loosen_lookups(use)

    def _follow_variable(self, place: Place, use: Use) -> None:
        if use.is_write and not use.lookups:
            self._write(place, use.variable, use)
        elif use.scope is Scope.GLOBAL and (
            place.value() is MISSING or inspect.ismodule(place.value())  # a builtin or a module
        ):
            self._follow(place.value(), use.variable, use)
        else:
            if is_updated := use.is_update and not use.lookups:
                self._found.updates.add(place.identity)
            value = self._read(place, use.variable, is_used=not is_updated)
            self._follow(value, use.variable, use)

    def _follow(self, value: Any, name: str, use: Use) -> None:
        """Guard a chain of lookups. The code may do anything with the value at its end."""
        if value is MISSING or isinstance(value, _WITHOUT_STATE):
            return
        if changes := places.of_change_count(value):
            self._read(changes, name)
        if not use.lookups:
            self._loosen_value(value, name)
            return
        lookup, rest = use.lookups[0], use._replace(lookups=use.lookups[1:])
        place = None if isinstance(value, np.ndarray) else places.after(value, lookup)
        if use.is_write and not rest.lookups:
            if lookup.is_item or isinstance(value, Mapping):
                self._write_items(value, name, use)
            if place:
                self._write(place, f"{name}{lookup}", use)
        elif lookup == EACH_FIELD:
            self._follow_fields(value, name)
        elif place:
            name = f"{name}{lookup}"[-_MAX_NAME:]
            value = self._read(place, name) if self._may_change(value, place) else place.value()
            self._follow(value, name, rest)
        elif not use.is_write:  # This is a method or a property, whose own call may be recorded.
            self._loosen_lookups(rest)
            self._note_call(value, name)
            only_writes = lookup.key in bytecode.WRITING_METHODS
            reads_items = isinstance(value, _WITH_CONTENTS) and not only_writes
            if reads_items or (self._has_unseen_calls and not isinstance(value, _CONTAINERS)):
                self._loosen_value(value, name)

    def _follow_fields(self, value: Any, name: str) -> None:
        if not dataclasses.is_dataclass(value):
            self._loosen_value(value, name)
        elif id(value) not in self._taken_apart:
            self._taken_apart.add(id(value))
            for field in dataclasses.fields(value):
                self._follow(value, name, Use(lookups=(Lookup(field.name), EACH_FIELD)))

    def _note_call(self, value: Any, name: str) -> None:
        """Note that the code may call this value or its methods, or advance it as an iterator."""
        self._found.needs_ints |= isinstance(value, Iterator) or self._user_code.is_foreign(value)
        self._found.called.append((name, value))

    def _may_change(self, owner: Any, place: Place) -> bool:
        if inspect.ismodule(owner):
            return self._user_code.includes(vars(owner)) and not inspect.ismodule(place.value())
        return not isinstance(owner, tuple)

    def _read(self, place: Place, name: str, is_used: bool = True) -> Any:
        value = place.value()
        if is_used:
            self.used[place.identity] = place.owner, place.lookup
        if place.identity not in self.guards and not isinstance(value, TracedTensor):
            self.guards[place.identity] = Guard(name, place.read)
            self._owners.append(place.owner)
        return value

    def _write(self, place: Place, name: str, use: Use) -> None:
        self._note_write(place.identity, name, place.value(), use)
        if use.is_update:
            self._found.updates.add(place.identity)
        self._write_items(place.value(), name, use)  # `log += [x]` changes the list as well.

    def _write_items(self, container: Any, name: str, use: Use) -> None:
        self._note_write((id(container), ANY_ITEM), name, container, use)

    def _note_write(self, identity: Hashable, name: str, value: Any, use: Use) -> None:
        self._found.writes.setdefault(identity, (name, value))
        if not use.follows_read:
            self.written.add(identity)

    def _loosen_lookups(self, use: Use) -> None:
        """Make the lookups loose, and each of their tails, since the first owners may be gone."""
        for start in range(len(use.lookups)):
            tail = use._replace(scope=Scope.LOCAL, variable="", lookups=use.lookups[start:])
            self._loose_lookups[tail] = None

    def _loosen_value(self, value: Any, name: str) -> None:
        """Make a value loose, and a container's items too, level by level while there is room."""
        queue, room = deque([(value, name)]), _MAX_NESTED_ITEMS
        while queue:
            value, name = queue.popleft()
            is_plain = value is MISSING or isinstance(value, _WITHOUT_STATE)
            if is_plain or id(value) in self._loose_values:
                continue
            if isinstance(value, _WITH_CONTENTS):
                size = value.size if isinstance(value, np.ndarray) else len(value)
                room -= size if size <= MAX_ITEMS else 1
                if room < 0:
                    return
                items = self._guard_contents(value, name, size)
                queue.extend((item, f"{name}[{key!r}]"[-_MAX_NAME:]) for key, item in items)
            elif isinstance(value, MethodType):
                queue += [(value.__self__, name), (value.__func__, name)]
            if callable(value) or isinstance(value, Iterator):
                self._note_call(value, name)
            self._loose_values[id(value)] = value
            self._unpaired.append((value, name))

    def _guard_contents(self, value: Any, name: str, size: int) -> Iterable[tuple[Any, Any]]:
        """Guard what a container holds, and return its items with their keys."""
        is_array, items = isinstance(value, np.ndarray), []
        if size <= MAX_ITEMS and not is_array:
            items = list(value.items() if isinstance(value, dict) else enumerate(value))
        is_fixed = isinstance(value, tuple) or (
            is_array and size > MAX_ITEMS and not self._any_size
        )
        if not (is_fixed or any(isinstance(item, TracedTensor) for _, item in items)):
            self.guards[id(value), ANY_ITEM] = ContentsGuard(name, value)
            self.used[id(value), ANY_ITEM] = value, ANY_ITEM
        return items

    def _pair(self, value: Any, name: str) -> None:
        """Follow, from a loose value, each loose lookup that can have been made on it."""
        names = set(type.__dir__(value) if inspect.isclass(value) else object.__dir__(value))
        if dataclasses.is_dataclass(value):
            names.add(EACH_FIELD.key)
        # The items of a small container are guarded and loose already, so they need no lookups.
        is_open = isinstance(value, _CONTAINERS) and len(value) <= MAX_ITEMS
        for use in list(self._loose_lookups):
            key, is_item = use.lookups[0]
            if is_open and not use.is_write:
                is_possible = key in names and not is_item
            elif is_item:
                is_possible = isinstance(value, Mapping | list | tuple)
            else:
                is_possible = key in names or use.is_optional or isinstance(value, Mapping)
            if is_possible:
                self._follow(value, name, use)
        if changes := places.of_change_count(value):
            self._read(changes, name)
        if isinstance(value, FunctionType):
            self._follow_unseen_closure(value)

    def _follow_unseen_closure(self, function: FunctionType) -> None:
        executed = self._recording.functions.get(id(function.__code__))
        if executed and executed.has_unseen_calls:
            closure = closure_of(function)
            for use in bytecode.uses_in(executed.code):
                if use.scope is Scope.CLOSURE:
                    self._follow_variable(places.of_cell(closure[use.variable]), use)
