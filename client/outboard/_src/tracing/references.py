"""Replaces objects wherever the program has stored them, which the garbage collector can tell."""

import contextlib
import gc
import inspect
from collections import deque
from collections.abc import Callable, Sequence
from types import CellType
from typing import Any


def replace_everywhere(olds: Sequence[Any], news: Sequence[Any]) -> None:
    """Put each new object in place of an old one, in containers, variables and attributes.

    This goes through all of the process's objects, so it takes some tens of milliseconds.
    """
    new_by_id = dict(zip(map(id, olds), news, strict=True))

    def updated(value: Any) -> Any:
        return new_by_id.get(id(value), value)

    olds = tuple(olds)  # This one tuple stays as it is, so that no new object gets an old id.
    holders = [holder for holder in gc.get_referrers(*olds) if holder is not olds]
    for holder in holders:
        _update(holder, updated)
    if tuples := [x for x in holders if type(x) is tuple or _is_named_tuple(x)]:
        replace_everywhere(tuples, [tuple.__new__(type(x), map(updated, x)) for x in tuples])


def _is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def _update(holder: Any, updated: Callable[[Any], Any]) -> None:
    if isinstance(holder, list | deque):
        for index, item in enumerate(list(holder)):
            if updated(item) is not item:
                holder[index] = updated(item)
    elif isinstance(holder, set):
        items = list(map(updated, holder))
        holder.clear()
        holder.update(items)
    elif isinstance(holder, dict):
        _update_dict(holder, updated)
    elif isinstance(holder, CellType):
        holder.cell_contents = updated(holder.cell_contents)
    for base in type(holder).__mro__:
        for slot in filter(inspect.ismemberdescriptor, vars(base).values()):
            with contextlib.suppress(AttributeError):  # A slot may be empty or read-only.
                if updated(value := slot.__get__(holder)) is not value:
                    slot.__set__(holder, updated(value))
    if type(holder).__dictoffset__ and not inspect.isclass(holder):
        _update_dict(vars(holder), updated)


def _update_dict(holder: dict[Any, Any], updated: Callable[[Any], Any]) -> None:
    items = list(holder.items())
    if is_rebuilt := any(updated(key) is not key for key, _ in items):
        holder.clear()
    # Python caches a class's attributes, so its dict must be changed only through the class.
    classes = (
        [x for x in gc.get_referrers(holder) if inspect.isclass(x)]
        if "__module__" in holder
        else []
    )
    for key, value in items:
        if is_rebuilt or updated(value) is not value:
            if classes:
                type.__setattr__(classes[0], key, updated(value))
            else:
                holder[updated(key)] = updated(value)
