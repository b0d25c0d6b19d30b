"""Places that hold a Python value: a variable, an attribute or an item."""

import inspect
import sys
import weakref
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from types import CellType
from typing import Any, NamedTuple

from outboard._src.trace_cache.bytecode import Lookup
from outboard._src.tracing.guards import MISSING, value_of


class Place(NamedTuple):
    owner: Any
    lookup: Lookup
    read: Callable[[], Any]

    @property
    def identity(self) -> Hashable:
        return id(self.owner), self.lookup

    def value(self) -> Any:
        return value_of(self.read)


def of_cell(cell: CellType) -> Place:
    return Place(cell, Lookup("cell_contents"), partial(getattr, cell, "cell_contents"))


def of_item(owner: Mapping[Any, Any], key: Any) -> Place:
    """Return an item's place. It reads with `get`, since `[]` would add to a defaultdict."""
    return Place(owner, Lookup(key, is_item=True), partial(owner.get, key, MISSING))


def of_change_count(value: Any) -> Place | None:
    """Return the place where a PyTorch tensor counts its changes, or None for other values."""
    if not isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        return None
    return Place(value, Lookup("_version"), partial(getattr, weakref.proxy(value), "_version"))


def after(owner: Any, lookup: Lookup) -> Place | None:
    """Return the place that a lookup leads to, or None if a guard would have to run code."""
    if lookup.is_item and isinstance(owner, Mapping):
        return of_item(owner, lookup.key)
    if lookup.is_item:
        is_index = isinstance(owner, list | tuple) and isinstance(lookup.key, int)
        return Place(owner, lookup, partial(owner.__getitem__, lookup.key)) if is_index else None
    if inspect.ismodule(owner) and lookup.key != "__dict__":
        return of_item(vars(owner), lookup.key)
    declared = inspect.getattr_static(owner, lookup.key, MISSING)
    if declared is MISSING and isinstance(owner, Mapping):
        return of_item(owner, lookup.key)
    if _is_computed(owner, lookup.key, declared):
        return None
    held = weakref.proxy(owner) if type(owner).__weakrefoffset__ else owner
    return Place(owner, lookup, partial(getattr, held, lookup.key, MISSING))


def _is_computed(owner: Any, key: str, declared: Any) -> bool:
    if key == "__class__" or (isinstance(owner, tuple) and key in getattr(owner, "_fields", ())):
        return False
    if key == "__dict__":
        return inspect.isclass(owner)
    is_descriptor = hasattr(type(declared), "__get__") and not inspect.ismemberdescriptor(declared)
    is_stored = not inspect.isclass(owner) and key in getattr(owner, "__dict__", ())
    return is_descriptor and not is_stored
