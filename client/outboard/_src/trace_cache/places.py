"""Places that hold a Python value: a variable, an attribute or an item."""

import inspect
import sys
import weakref
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from types import CellType
from typing import Any, NamedTuple

from outboard._src.trace_cache.bytecode import Step
from outboard._src.tracing.guards import MISSING


class Place(NamedTuple):
    owner: Any
    step: Step
    read: Callable[[], Any]

    @property
    def identity(self) -> Hashable:
        return id(self.owner), self.step

    def value(self) -> Any:
        try:
            return self.read()
        except Exception:  # it is absent, and a class's own __getattr__ may say so in any way
            return MISSING


def of_cell(cell: CellType) -> Place:
    return Place(cell, Step("cell_contents"), partial(getattr, cell, "cell_contents"))


def of_item(owner: Mapping[Any, Any], key: Any) -> Place:
    """Read with `get`, since `[]` would add the key to a defaultdict."""
    return Place(owner, Step(key, is_item=True), partial(owner.get, key, MISSING))


def of_change_count(value: Any) -> Place | None:
    """A PyTorch tensor counts the changes that are made to it in place."""
    if not isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        return None
    return Place(value, Step("_version"), partial(getattr, weakref.proxy(value), "_version"))


def after(owner: Any, step: Step) -> Place | None:
    """None for what only code can give, such as a method or a property: a guard must not run it."""
    if step.is_item and isinstance(owner, Mapping):
        return of_item(owner, step.key)
    if step.is_item:
        is_index = isinstance(owner, list | tuple) and isinstance(step.key, int)
        return Place(owner, step, partial(owner.__getitem__, step.key)) if is_index else None
    if inspect.ismodule(owner) and step.key != "__dict__":
        return of_item(vars(owner), step.key)
    declared = inspect.getattr_static(owner, step.key, MISSING)
    if declared is MISSING and isinstance(owner, Mapping):
        return of_item(owner, step.key)
    if _is_computed(owner, step.key, declared):
        return None
    held = weakref.proxy(owner) if type(owner).__weakrefoffset__ else owner
    return Place(owner, step, partial(getattr, held, step.key, MISSING))


def _is_computed(owner: Any, key: str, declared: Any) -> bool:
    if key == "__class__" or (isinstance(owner, tuple) and key in getattr(owner, "_fields", ())):
        return False
    if key == "__dict__":
        return inspect.isclass(owner)
    is_descriptor = hasattr(type(declared), "__get__") and not inspect.ismemberdescriptor(declared)
    is_stored = not inspect.isclass(owner) and key in getattr(owner, "__dict__", ())
    return is_descriptor and not is_stored
