"""Guards what a traced function has read from globals, closures and objects such as `self`.

The frames tell which functions ran and on which objects; their bytecode tells what they read.
"""

import contextlib
import inspect
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from outboard.tensor import TracedTensor
from outboard.tracing import bytecode, guards
from outboard.tracing.bytecode import Step
from outboard.tracing.frames import UserCode, cells_of
from outboard.tracing.guards import MAX_ITEMS, MISSING, ContentsGuard, Guard

_CONTAINERS = (list, dict, set, tuple)
_READING_METHODS = ("copy", "count", "get", "index", "items", "keys", "values")
_WITHOUT_STATE = (TracedTensor, int, float, str, bytes, types.NoneType, np.generic, np.dtype)


@contextlib.contextmanager
def guarded(function: Callable[..., Any]) -> Iterator[list[Guard]]:
    """Call the function within this block. The list that it gives is filled when it ends."""
    found: list[Guard] = []
    user_code = UserCode(function)
    with guards.tracing(), user_code.recording() as frames:
        yield found
    candidates = _Search(user_code).through(frames)
    frames.clear()
    # An object that the function made for its own use has gone with the frames. And a guard that
    # fails at once reads something that is made anew each time, so it could never hold.
    found.extend(guard for guard in candidates if guard.has_owner() and guard.holds())


class _Search:
    def __init__(self, user_code: UserCode) -> None:
        self._user_code = user_code
        self._guards: dict[Hashable, Guard] = {}
        self._owners: list[Any] = []  # kept alive, since their ids are in the keys above
        self._assigned: set[str] = set()
        self._new_cells: set[int] = set()

    def through(self, frames: Iterable[types.FrameType]) -> list[Guard]:
        for frame in frames:
            self._assigned |= bytecode.names_assigned_in(frame.f_code)
        for frame in frames:
            self._visit(frame)
        return list(self._guards.values())

    def _visit(self, frame: types.FrameType) -> None:
        closure, made = cells_of(frame)
        self._new_cells.update(map(id, made))
        variables = frame.f_locals
        items: dict[str, Any] = {}
        for variable, is_global, steps in bytecode.reads_in(frame.f_code):
            cell = closure.get(variable)
            if is_global:
                value = self._global(frame.f_globals, variable, variable)
            elif cell is not None and id(cell) not in self._new_cells:
                read = partial(getattr, cell, "cell_contents")
                value = self._guard(cell, variable, variable, read)
            elif steps:
                value = variables.get(variable)
            else:
                continue
            items |= self._follow(value, variable, steps)
        # A loop's variable shows only its last value, and `layers[i].rate` has none. So whatever
        # the code reads of a local or of an expression, it may have read of any of these items.
        for steps in _steps_from_locals(frame.f_code) if items else ():
            for name, item in items.items():
                self._follow(item, name, steps)

    def _follow(self, value: Any, name: str, steps: Sequence[Step]) -> dict[str, Any]:
        """Guard each step. If they end at a container, give its items by name."""
        for step in steps:
            if value is MISSING or isinstance(value, _WITHOUT_STATE):
                return {}
            if isinstance(value, np.ndarray) or (
                isinstance(value, _CONTAINERS) and not step.is_item and step.key in _READING_METHODS
            ):
                break
            name = f"{name}{step}"
            take = self._item if step.is_item else self._attribute
            value = take(value, step.key, name)
        return self._contents(value, name)

    def _global(self, module_globals: dict[str, Any], key: str, name: str) -> Any:
        value = module_globals.get(key, MISSING)
        if value is MISSING or inspect.ismodule(value):  # built in, or imported
            return value
        return self._guard(module_globals, key, name, partial(module_globals.get, key, MISSING))

    def _attribute(self, owner: Any, key: Any, name: str) -> Any:
        if inspect.ismodule(owner):
            if self._user_code.includes(vars(owner)):
                return self._global(vars(owner), key, name)
            return vars(owner).get(key, MISSING)
        declared = inspect.getattr_static(owner, key, MISSING)
        if isinstance(owner, tuple) and key in getattr(owner, "_fields", ()):
            return getattr(owner, key)
        if declared is MISSING and isinstance(owner, Mapping):
            return self._item(owner, key, name)
        if _is_computed(owner, key, declared):
            return MISSING
        held = weakref.proxy(owner) if type(owner).__weakrefoffset__ else owner
        return self._guard(owner, key, name, partial(getattr, held, key, MISSING))

    def _item(self, owner: Any, key: Any, name: str) -> Any:
        if isinstance(owner, Mapping):  # `get`, since `[]` would add the key to a defaultdict
            return self._guard(owner, (key,), name, partial(owner.get, key, MISSING))
        if isinstance(owner, list) and isinstance(key, int):
            return self._guard(owner, (key,), name, partial(owner.__getitem__, key))
        is_there = isinstance(owner, tuple) and key in range(-len(owner), len(owner))
        return owner[key] if is_there else MISSING

    def _contents(self, value: Any, name: str) -> dict[str, Any]:
        if isinstance(value, np.ndarray) and value.size <= MAX_ITEMS:
            self._add(value, None, ContentsGuard(name, value))
        if not isinstance(value, _CONTAINERS):
            return {}
        items: Any = value.items() if isinstance(value, dict) else enumerate(value)
        named = {f"{name}[{k!r}]": item for k, item in items} if len(value) <= MAX_ITEMS else {}
        is_traced = any(isinstance(item, TracedTensor) for item in named.values())
        if not (is_traced or isinstance(value, tuple)):
            self._add(value, None, ContentsGuard(name, value))
        return named

    def _guard(self, owner: Any, key: Hashable, name: str, read: Callable[[], Any]) -> Any:
        guard = Guard(name, read)
        if not isinstance(value := guard.value(), TracedTensor):
            self._add(owner, key, guard)
        return value

    def _add(self, owner: Any, key: Hashable, guard: Guard) -> None:
        if self._guards.setdefault((id(owner), key), guard) is guard:
            self._owners.append(owner)
            # The bytecode shows assignments to names, but not all the ways to change a container.
            if key in self._assigned or not isinstance(key, str):
                guards.tolerate_tracing(guard)


def _is_computed(owner: Any, key: str, declared: Any) -> bool:
    """A method or a property, which a guard must not run. If it ran, its frame was recorded."""
    is_descriptor = hasattr(type(declared), "__get__") and not inspect.ismemberdescriptor(declared)
    is_stored = not inspect.isclass(owner) and key in getattr(owner, "__dict__", ())
    return is_descriptor and not is_stored


def _steps_from_locals(code: types.CodeType) -> Iterator[tuple[Step, ...]]:
    """Those of its comprehensions too."""
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    for variable, is_global, steps in bytecode.reads_in(code):
        if steps and not is_global and variable not in (*parameters, *code.co_freevars):
            yield steps
    for nested in filter(inspect.iscode, code.co_consts):
        yield from _steps_from_locals(nested)
