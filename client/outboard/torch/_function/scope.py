"""Finds the modules that a step uses, and the slots that it reads and rebinds."""

import itertools
import operator
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules import module as modules

from outboard._src.trace_cache.bytecode import Lookup
from outboard._src.trace_cache.user_code import UserCode
from outboard._src.tracing.guards import MAX_ITEMS, MISSING, is_same
from outboard._src.tracing.trees import Structure
from outboard.torch._function import slots, symbols, trees
from outboard.torch._function.capture import Capture, cannot_follow
from outboard.torch._function.guards import ContentsGuard, Watched, placement
from outboard.torch._function.on_cpu import OnCpu
from outboard.torch._function.operators import Operators
from outboard.torch._function.recording import operand_of, without_gradient
from outboard.torch._function.slots import Grad, Item, Slot
from outboard.torch._lazy.values import Storage, Value
from outboard.torch._tensors import access
from outboard.torch._tensors.tensor import RemoteTensor, empty, view_of

_MEMBERS = ("_parameters", "_buffers", "_modules")
_GLOBAL_HOOKS = [x for name, x in vars(modules).items() if name.endswith("_hooks") and x == {}]
_MAX_DEPTH = 3  # This reaches a dict within a module's configuration.
_grad = torch._C.TensorBase.grad


class Scope:
    """What surrounds a step. `restore` undoes all that the step has done to it."""

    def __init__(self, capture: Capture, operators: Operators, user_code: UserCode) -> None:
        self._capture, self._operators, self._user_code = capture, operators, user_code
        self.watched: dict[int, Watched] = {}  # by the container's id
        self.owners: dict[int, int] = {}  # the id of the object whose attributes a dict has
        self.names: dict[Storage, str] = {}  # those of parameters and buffers
        # For each input that is a tensor, this has the device's stand-in and its first placement.
        self.placed: dict[int, tuple[RemoteTensor, Any]] = {}
        self.counters: list[Item] = []  # The step only ever adds to these.
        self.reads: dict[Slot, tuple[Structure, tuple[Hashable, ...]]] = {}
        self.differentiated: dict[int, Grad] = {}  # by the ids of the leaves that backward reaches
        self._given: dict[Slot, tuple[list[Any], Structure]] = {}
        self._originals: dict[Item, Any] = {}
        self._stand_ins: dict[int, tuple[Any, int]] = {}  # by id, each with its input's position
        self._grads: dict[int, tuple[Grad, RemoteTensor, Any]] = {}  # by the tensor's id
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
        capture.wrap(
            Module, "zero_grad", lambda *a, **k: self.zero_grad(a[1].parameters(), *a, **k)
        )
        capture.wrap(torch.autograd, "_engine_run_backward", self._run_backward)
        capture.replace(RemoteTensor, "grad", property(self._get_grad, self._set_grad))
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
            if not is_large and not (isinstance(x, dict) and Item.of(x, key, "") in self.reads):
                self.watch(item, watched.name_of(key), depth - 1, opens_objects=opens_objects)

    def put(self, items: dict[Any, Any], key: Any, value: Any) -> None:
        """Set an entry as if that had been done before the step."""
        items[key] = value
        if id(items) in self.watched:
            self.watched[id(items)].seen[key] = value

    def stand_in(self, leaf: Any, description: Hashable) -> Any:
        """Make a leaf an input of the capture, if it varies, and return what the step gets."""
        if not trees.varies(description):
            return leaf
        capture, position = self._capture, len(self._capture.inputs)
        capture.inputs.append(leaf)
        capture.placeholders[placeholder := Value()] = _reader(leaf)
        if isinstance(description, trees.Spec):
            with capture.outside():
                stand_in = self._tensor_for(description, placeholder)
            twin = getattr(stand_in, "twin", stand_in)
            self.placed[position] = twin, placement(twin)
        else:
            formula = operator.itemgetter(position)
            stand_in = symbols.number(symbols.Symbol(capture, description, placeholder, formula))  # type: ignore[arg-type]
        self._stand_ins[id(stand_in)] = stand_in, position
        return stand_in

    def position_of(self, x: Any) -> int | None:
        """Return the position of the input for which this stands."""
        return self._stand_ins.get(id(x), (None, None))[1]

    def _tensor_for(self, spec: trees.Spec, placeholder: Value) -> torch.Tensor:
        with torch.inference_mode(False):
            tensor = empty(spec.layout)
            access.write(tensor, placeholder)
            self._capture.made.add(tensor._storage)
            if spec.is_on_cpu and spec.requires_grad:
                raise cannot_follow("take a CPU tensor that requires a gradient")
            if not spec.is_leaf:
                return without_gradient(tensor, "reach what was computed before the step")
            return OnCpu(tensor) if spec.is_on_cpu else tensor.requires_grad_(spec.requires_grad)

    def read(self, slot: Item) -> None:
        """Put stand-ins into a slot, so that the recording serves whatever it has at a call."""
        if slot not in self.reads:
            self._originals[slot] = slot.get(())
            slot.set((), self._stand_ins_for(slot, slot.get(())))

    def _stand_ins_for(self, slot: Slot, contents: Any) -> Any:
        leaves, structure, descriptions = slots.take_apart(contents)
        self.reads[slot] = structure, descriptions
        self._given[slot] = given = list(map(self.stand_in, leaves, descriptions)), structure
        return trees.unflatten(structure, iter(given[0]))

    def zero_grad(
        self, parameters: Iterable[Any], method: Any, owner: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Call a `zero_grad`, such that what the gradients were before does not matter."""
        if args[0] if args else kwargs.get("set_to_none", True):
            for parameter in parameters:
                parameter.grad = None
        return method(owner, *args, **kwargs)

    def _get_grad(self, tensor: RemoteTensor) -> Any:
        if slot := self._first_use_of_grad(tensor):
            with self._capture.outside():
                contents = slot.get(self._capture.inputs)
            _grad.__set__(tensor, self._stand_ins_for(slot, contents))
        return _grad.__get__(tensor)

    def _set_grad(self, tensor: RemoteTensor, value: Any) -> None:
        self._first_use_of_grad(tensor)
        _grad.__set__(tensor, value)

    def _first_use_of_grad(self, tensor: RemoteTensor) -> Grad | None:
        if not self._capture.is_active or id(tensor) in self._grads or not tensor.is_leaf:
            return None
        if slot := self._grad_of(tensor):
            self._grads[id(tensor)] = slot, tensor, _grad.__get__(tensor)
        return slot

    def _grad_of(self, tensor: RemoteTensor) -> Grad | None:
        """Return the slot of a tensor's gradient, unless the step has made that tensor."""
        if (position := self.position_of(tensor)) is not None:
            return Grad(position)
        operators = self._operators
        return Grad(operators.meet(tensor)) if operators.is_from_outside(tensor) else None

    def _run_backward(self, run: Any, roots: Any, *args: Any, **kwargs: Any) -> Any:
        accumulates = kwargs.get("accumulate_grad")
        for leaf in _leaves_behind(roots):
            if isinstance(leaf, RemoteTensor):
                if slot := self._grad_of(leaf):
                    self.differentiated[id(leaf)] = slot
                if accumulates:
                    self._get_grad(leaf)
            elif accumulates and leaf.numel():
                raise cannot_follow("give a gradient to a tensor on the CPU; move it to the device")
        return run(roots, *args, **kwargs)

    def changes(self) -> dict[Slot, Any]:
        """Return the slots that the step has rebound, and what it has left in them."""
        now: dict[Slot, Any] = {slot: _grad.__get__(x) for slot, x, _ in self._grads.values()}
        now |= {slot: slot.get(()) for slot in self.reads if isinstance(slot, Item)}
        for slot, (given, structure) in self._given.items():
            leaves, shape = trees.flatten(now[slot])
            if shape == structure and all(map(operator.is_, leaves, given)):
                del now[slot]
        for watched in self.watched.values():
            for key in _changed_keys(watched):
                slot = Item.of(watched.container, key, watched.name_of(key))
                if slot not in self.reads:
                    now[slot] = slot.get(())
        return now

    def original(self, slot: Item) -> Any:
        return self.watched[id(slot.items)].seen.get(slot.key, MISSING)

    def restore(self) -> None:
        for _, tensor, grad in self._grads.values():
            _grad.__set__(tensor, grad)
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
        for kept in (self._stand_ins, self.placed, self._given, self._grads, self._modules):
            kept.clear()

    def guard(self) -> ContentsGuard:
        keys: dict[int, set[Any]] = {}
        for slot in (*self.reads, *self.counters):
            if isinstance(slot, Item):
                keys.setdefault(id(slot.items), set()).add(slot.key)
        return ContentsGuard(self.watched.values(), keys)

    def coverage(self) -> Callable[[Any, Lookup], bool]:
        """Return what tells whether a place is among those that are watched or are slots."""
        keys = [(id(x.items), x.key) for x in self.reads if isinstance(x, Item)]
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


def _reader(leaf: Any) -> Callable[[], Any]:
    """Return what gives an input's value, even if the step writes to the same storage."""
    if not isinstance(leaf, RemoteTensor):
        return lambda: operand_of(leaf)
    frozen = Storage(leaf._storage.layout)
    frozen.value = leaf._storage.value
    return lambda: access.read(view_of(frozen, leaf._layout, leaf._offset))


def _leaves_behind(roots: Iterable[Any]) -> Iterator[torch.Tensor]:
    """Yield the tensors to which a backward from these may give a gradient."""
    stack, seen = list(map(torch.autograd.graph._get_grad_fn_or_grad_acc, roots)), set()
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [parent for parent, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
