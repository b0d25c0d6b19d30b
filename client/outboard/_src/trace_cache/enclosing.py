"""Guards what a traced function has read from globals, closures and objects such as `self`.

A recording tells which functions ran and on which objects; their bytecode tells what they read.
That settles `config.lr` and `self.lr`, but not `block.lr` in a loop, nor `choose().lr`. So the
search keeps two sets: the *loose steps*, whose owner is not known, and the *loose values*, which
the code has passed, stored or iterated over. Any of those steps may have been taken from any of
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
from typing import Any

import numpy as np

from outboard._src.tensor import TracedTensor
from outboard._src.trace_cache import bytecode, places
from outboard._src.trace_cache.bytecode import (
    ANY_ITEM,
    EACH_FIELD,
    WRITING_METHODS,
    Scope,
    Step,
    Use,
)
from outboard._src.trace_cache.frames import Held, Ran, Recording, closure_of
from outboard._src.trace_cache.places import Place
from outboard._src.trace_cache.user_code import UserCode
from outboard._src.tracing import guards
from outboard._src.tracing.guards import MAX_ITEMS, MISSING, ContentsGuard, Guard

_CONTAINERS = (list, dict, set, tuple, deque)
_WITH_CONTENTS = (*_CONTAINERS, np.ndarray)
_WITHOUT_STATE = (TracedTensor, int, float, str, bytes, NoneType, np.generic, np.dtype)
_MAX_NESTED_ITEMS = 8 * MAX_ITEMS  # in a container and all those within it
_MAX_NAME = 200  # or the names along a linked list would grow without end


@contextlib.contextmanager
def guarded(function: Callable[..., Any]) -> Iterator[list[Guard]]:
    """Call the function within this block. The list that it gives is filled when it ends."""
    found: list[Guard] = []
    user_code = UserCode(function)
    recording = Recording(user_code)
    with guards.tracing() as written:
        with recording.active():
            yield found
        search = _Search(user_code, recording)
        search.run()
        written |= search.written
    for place, guard in search.guards.items():
        if guard.holds():  # if not, it reads something that is made anew each time
            found.append(guard)
            if place in written:
                guards.note_written(guard, place)


class _Search:
    def __init__(self, user_code: UserCode, recording: Recording) -> None:
        self.guards: dict[Hashable, Guard] = {}  # by the identity of their places
        self.written: set[Hashable] = set()
        self._user_code = user_code
        self._recording = recording
        self._has_unseen_calls = any(ran.has_unseen_calls for ran in recording.functions.values())
        self._taken_apart: set[int] = set()  # dataclasses, by id
        self._owners: list[Any] = []  # kept alive, since their ids are in those identities
        self._loose_steps: dict[Use, None] = {}  # a set in a repeatable order
        self._loose_values: dict[int, Any] = {}
        self._unpaired: deque[tuple[Any, str]] = deque()

    def run(self) -> None:
        for ran in self._recording.functions.values():
            for use in bytecode.uses_in(ran.code):
                self._from_code(ran, use)
        for held in self._recording.held.values():
            for use in held.uses:
                self._from_call(held, use)
        for use in self._recording.of_temporaries:  # each may be a copy or a wrapper of another
            if not use.is_write:
                self._loosen_steps(use)
        while self._unpaired:
            self._pair(*self._unpaired.popleft())

    def _from_code(self, ran: Ran, use: Use) -> None:
        if use.scope is Scope.GLOBAL:
            self._follow_variable(places.of_item(ran.module_globals, use.variable), use)
        elif use.scope is Scope.MODULE:
            with contextlib.suppress(ImportError):  # the statement may never have run
                name = importlib.util.resolve_name(
                    use.variable, ran.module_globals.get("__package__")
                )
                self._follow(sys.modules.get(name), name, use)
        elif not use.is_write and (use.scope is Scope.LOCAL or ran.has_unseen_calls):
            self._loosen_steps(use)

    def _from_call(self, held: Held, use: Use) -> None:
        if type(held.value) is not CellType:
            self._follow(held.value, use.variable, use)
            is_named = use.steps and ANY_ITEM not in use.steps
            if use.is_write and use.scope is Scope.LOCAL and is_named:
                self._loosen_steps(use)  # `for layer in layers: layer.training = True`
        elif not held.is_new_cell:
            self._follow_variable(places.of_cell(held.value), use)
        elif not use.is_write:
            self._loosen_steps(use)

    def _follow_variable(self, place: Place, use: Use) -> None:
        if use.is_write and not use.steps:
            self._write(place)
        elif use.scope is Scope.GLOBAL and (
            place.value() is MISSING or inspect.ismodule(place.value())  # built in, or imported
        ):
            self._follow(place.value(), use.variable, use)
        else:
            self._follow(self._read(place, use.variable), use.variable, use)

    def _follow(self, value: Any, name: str, use: Use) -> None:
        """Guard each step. The code has the value at their end in hand, so that is loose."""
        if value is MISSING or isinstance(value, _WITHOUT_STATE):
            return
        if changes := places.of_change_count(value):
            self._read(changes, name)
        if not use.steps:
            self._loosen_value(value, name)
            return
        step, rest = use.steps[0], use._replace(steps=use.steps[1:])
        place = None if isinstance(value, np.ndarray) else places.after(value, step)
        if use.is_write and not rest.steps:
            if step.is_item or isinstance(value, Mapping):
                self.written.add((id(value), ANY_ITEM))
            if place:
                self._write(place)
        elif step == EACH_FIELD:
            self._follow_fields(value, name)
        elif place:
            name = f"{name}{step}"[-_MAX_NAME:]
            value = self._read(place, name) if self._may_change(value, place) else place.value()
            self._follow(value, name, rest)
        elif not use.is_write:  # a method or a property, whose own call was recorded if it could be
            self._loosen_steps(rest)
            reads_items = isinstance(value, _WITH_CONTENTS) and step.key not in WRITING_METHODS
            if reads_items or (self._has_unseen_calls and not isinstance(value, _CONTAINERS)):
                self._loosen_value(value, name)

    def _follow_fields(self, value: Any, name: str) -> None:
        if not dataclasses.is_dataclass(value):
            self._loosen_value(value, name)
        elif id(value) not in self._taken_apart:
            self._taken_apart.add(id(value))
            for field in dataclasses.fields(value):
                self._follow(value, name, Use(steps=(Step(field.name), EACH_FIELD)))

    def _may_change(self, owner: Any, place: Place) -> bool:
        if inspect.ismodule(owner):
            return self._user_code.includes(vars(owner)) and not inspect.ismodule(place.value())
        return not isinstance(owner, tuple)

    def _read(self, place: Place, name: str) -> Any:
        value = place.value()
        if place.identity not in self.guards and not isinstance(value, TracedTensor):
            self.guards[place.identity] = Guard(name, place.read)
            self._owners.append(place.owner)
        return value

    def _write(self, place: Place) -> None:
        # `log += [x]` changes the list that the place holds as well.
        self.written |= {place.identity, (id(place.value()), ANY_ITEM)}

    def _loosen_steps(self, use: Use) -> None:
        """The later steps are loose by themselves too, since the first owners may be gone."""
        for start in range(len(use.steps)):
            steps = use.steps[start:]
            self._loose_steps[use._replace(scope=Scope.LOCAL, variable="", steps=steps)] = None

    def _loosen_value(self, value: Any, name: str) -> None:
        """What is in a container is loose too, level by level for as long as there is room."""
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
            self._loose_values[id(value)] = value
            self._unpaired.append((value, name))

    def _guard_contents(self, value: Any, name: str, size: int) -> Iterable[tuple[Any, Any]]:
        """Gives the items by their keys."""
        is_array, items = isinstance(value, np.ndarray), []
        if size <= MAX_ITEMS and not is_array:
            items = list(value.items() if isinstance(value, dict) else enumerate(value))
        is_fixed = isinstance(value, tuple) or (is_array and size > MAX_ITEMS)
        if not (is_fixed or any(isinstance(item, TracedTensor) for _, item in items)):
            self.guards[id(value), ANY_ITEM] = ContentsGuard(name, value)
        return items

    def _pair(self, value: Any, name: str) -> None:
        """Take from a loose value all the loose steps that it can have had."""
        names = set(type.__dir__(value) if inspect.isclass(value) else object.__dir__(value))
        if dataclasses.is_dataclass(value):
            names.add(EACH_FIELD.key)
        # The items of a small container are guarded and loose already, so they need no steps.
        is_open = isinstance(value, _CONTAINERS) and len(value) <= MAX_ITEMS
        for use in list(self._loose_steps):
            key, is_item = use.steps[0]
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
        ran = self._recording.functions.get(id(function.__code__))
        if ran and ran.has_unseen_calls:
            closure = closure_of(function)
            for use in bytecode.uses_in(ran.code):
                if use.scope is Scope.CLOSURE:
                    self._follow_variable(places.of_cell(closure[use.variable]), use)
