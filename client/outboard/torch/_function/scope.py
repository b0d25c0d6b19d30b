"""Finds the modules and containers that a step uses, and the entries that it rebinds there."""

import itertools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules import module as modules

from outboard._src.trace_cache.bytecode import Lookup
from outboard._src.trace_cache.user_code import UserCode
from outboard._src.tracing.guards import MAX_ITEMS, MISSING, is_same
from outboard.torch._function import symbols
from outboard.torch._function.capture import Capture
from outboard.torch._function.guards import ContentsGuard, Watched
from outboard.torch._function.inputs import Inputs
from outboard.torch._function.operators import Operators
from outboard.torch._function.slots import Item
from outboard.torch._lazy.values import Storage
from outboard.torch._tensors.tensor import RemoteTensor

_MEMBERS = ("_parameters", "_buffers", "_modules")
_GLOBAL_HOOKS = [x for name, x in vars(modules).items() if name.endswith("_hooks") and x == {}]
_MAX_DEPTH = 3  # This reaches a dict within a module's configuration.


class Scope:
    """What surrounds a step. `restore` undoes all that the step has done to it."""

    def __init__(
        self, capture: Capture, operators: Operators, inputs: Inputs, user_code: UserCode
    ) -> None:
        self._capture, self._operators, self._inputs = capture, operators, inputs
        self._user_code = user_code
        self.watched: dict[int, Watched] = {}  # by the container's id
        self.owners: dict[int, int] = {}  # the id of the object whose attributes a dict has
        self.names: dict[Storage, str] = {}  # those of parameters and buffers
        self.counters: list[Item] = []  # The step only ever adds to these.
        self._originals: dict[Item, Any] = {}
        self._modules: dict[int, Module] = {}

    def install(self) -> None:
        def using(method: Callable[..., Any], module: Module, /, *args: Any, **kwargs: Any) -> Any:
            self.watch_module(module)
            return method(module, *args, **kwargs)

        def making(method: Callable[..., Any], module: Module, /, *args: Any, **kwargs: Any) -> Any:
            self._modules[id(module)] = module
            return method(module, *args, **kwargs)

        capture = self._capture
        for name in ("_call_impl", "__getattr__", "__setattr__", "named_modules"):
            capture.wrap(Module, name, using)
        for name in ("__init__", "__setstate__"):
            capture.wrap(Module, name, making)
        for hooks in _GLOBAL_HOOKS:
            self.watch(hooks, "a global hook of modules")

    def watch_module(self, module: Module, name: str = "", root: str = "") -> None:
        if id(module) in self._modules:
            return
        self._modules[id(module)] = module
        root, attributes = root or f"{type(module).__name__}.", vars(module)
        # The guards on the user's own code know just which objects' attributes that reads.
        defined_in = vars(sys.modules.get(type(module).__module__, types))
        is_users = self._user_code.includes(defined_in)
        for members in filter(None, map(attributes.get, _MEMBERS)):
            self.watch(members, root + name, 1, owner=module)
        self.watch(attributes, root + name, _MAX_DEPTH, module, opens_objects=not is_users)
        for key, x in itertools.chain(*[attributes.get(kind, {}).items() for kind in _MEMBERS]):
            if isinstance(x, Module):
                self.watch_module(x, f"{name}{key}.", root)
            elif isinstance(x, RemoteTensor) and self._operators.is_from_outside(x):
                self.names.setdefault(x._storage, name + key)

    def watch(
        self, x: Any, name: str, depth: int = 1, owner: Any = None, opens_objects: bool = False
    ) -> None:
        """Guard a container's contents from now on, and those of the containers within it."""
        if not isinstance(x, dict | list | set):
            is_plain = hasattr(x, "__dict__") and not isinstance(x, torch.Tensor | types.ModuleType)
            if opens_objects and is_plain and not callable(x):
                self.watch(vars(x), f"{name}.", depth, x)
            return
        if id(x) in self.watched:
            return
        self.watched[id(x)] = watched = Watched(name, x, x.copy())
        if owner is not None:
            self.owners[id(x)] = id(owner)
        for key, item in (x.items() if isinstance(x, dict) else enumerate(x)) if depth > 1 else ():
            is_large = isinstance(item, dict | list | set) and len(item) > MAX_ITEMS
            if not is_large and not (
                isinstance(x, dict) and Item.of(x, key, "") in self._inputs.reads
            ):
                self.watch(item, watched.name_of(key), depth - 1, opens_objects=opens_objects)

    def put(self, items: dict[Any, Any], key: Any, value: Any) -> None:
        """Set an entry as if that had been done before the step."""
        items[key] = value
        if id(items) in self.watched:
            self.watched[id(items)].seen[key] = value

    def read(self, slot: Item) -> None:
        """Put stand-ins into a slot, so that the recording serves whatever it has at a call."""
        if slot not in self._inputs.reads:
            self._originals[slot] = slot.get(())
            slot.set((), self._inputs.stand_ins_for(slot, slot.get(())))

    def changes(self) -> dict[Item, Any]:
        """Return the slots that the step has rebound, and what it has left in them."""
        read = {slot: slot.get(()) for slot in self._originals}
        now = {slot: x for slot, x in read.items() if not self._inputs.is_as_given(slot, x)}
        for watched in self.watched.values():
            for key in _changed_keys(watched):
                slot = Item.of(watched.container, key, watched.name_of(key))
                if slot not in self._inputs.reads:
                    now[slot] = slot.get(())
        return now

    def original(self, slot: Item) -> Any:
        return self.watched[id(slot.items)].seen.get(slot.key, MISSING)

    def restore(self) -> None:
        for watched in list(self.watched.values()):
            _, container, seen = watched
            for key in _changed_keys(watched):
                Item.of(container, key, "").set((), seen.get(key, MISSING))
            if not isinstance(container, dict) and not is_same(tuple(container), tuple(seen)):
                del self.watched[id(container)]  # It is a log, or else the user's code guards it.
        for slot, contents in self._originals.items():
            slot.set((), contents)
            if id(slot.items) in self.watched:  # The copy may have been made with the stand-ins.
                self.watched[id(slot.items)].seen.pop(slot.key, None)
        self._modules.clear()

    def guard(self) -> ContentsGuard:
        keys: dict[int, set[Any]] = {}
        for slot in (*self._inputs.reads, *self.counters):
            if isinstance(slot, Item):
                keys.setdefault(id(slot.items), set()).add(slot.key)
        return ContentsGuard(self.watched.values(), keys)

    def coverage(self) -> Callable[[Any, Lookup], bool]:
        """Return what tells whether a place is among those that are watched or are slots."""
        keys = [(id(x.items), x.key) for x in self._inputs.reads if isinstance(x, Item)]
        keys += [(k, key) for k in self.owners for key in self.watched[k].seen]
        places = {(self.owners.get(k, k), key) for k, key in keys if isinstance(key, str)}

        return lambda owner, lookup: id(owner) in self.watched or (id(owner), lookup.key) in places


def _changed_keys(watched: Watched) -> list[Any]:
    _, now, seen = watched
    keys = now | seen if isinstance(now, dict) else ()
    return [key for key in keys if _differ(now.get(key, MISSING), seen.get(key, MISSING))]


def _differ(a: Any, b: Any) -> bool:
    """Compare a symbol by identity. Comparing its number would be a condition of the recording."""
    return a is not b if symbols.symbol_of(a) or symbols.symbol_of(b) else not is_same(a, b)
