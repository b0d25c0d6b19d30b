"""The kinds of object that can be kept."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils._pytree import tree_leaves

from outboard.torch._lazy import blobs
from outboard.torch._lazy.values import Blob, Layout, Storage, Value
from outboard.torch._persist.kept import Found, Kept, Specs, copy_of
from outboard.torch._tensors import access, generator, stepping
from outboard.torch._tensors.tensor import DEVICE, RemoteTensor, set_data
from outboard_protocol.errors import Error, InvalidArgumentError, UnavailableError, quoted


def kept_as(prefix: str, thing: Any, taken: Collection[Storage]) -> Kept:
    """`taken` are the storages that are kept already, which a module leaves as they are."""
    if isinstance(thing, torch.Tensor):
        return KeptTensor(prefix, thing)
    if isinstance(thing, Module):
        return KeptModule(prefix, thing, taken)
    if isinstance(thing, Optimizer):
        return KeptOptimizer(prefix, thing)
    if isinstance(thing, LRScheduler) and not isinstance(thing, ReduceLROnPlateau):
        return KeptScheduler(prefix, thing)
    if hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict"):
        return KeptState(prefix, thing)
    raise InvalidArgumentError(
        "persist keeps tensors, modules, optimizers and other objects with state_dict and "
        f"load_state_dict, but {quoted(prefix)} is a {type(thing).__name__}"
    )


class KeptTensor(Kept):
    def fixed(self) -> dict[str, torch.Tensor]:
        return {self.prefix: self.thing}

    def start(self) -> None:
        set_data(self.thing, self.thing.detach().to(DEVICE))


class KeptModule(Kept):
    """It keeps the tensors that the module has now, even if others are later wrapped around."""

    def __init__(self, prefix: str, module: Module, taken: Collection[Storage]) -> None:
        super().__init__(prefix, module)
        # A tensor is found by its owner's dict and its key, since it may be replaced there.
        self._places: dict[str, tuple[dict[str, Any], str]] = {}
        self._aliases: dict[str, str] = {}  # A tied tensor has one blob, under any of its names.
        self._derived: dict[str, tuple[dict[str, Any], str]] = {}  # buffers outside `state_dict`
        self._with_extras: dict[str, Module] = {}
        self._snapshots: dict[str, Storage] = {}
        names: dict[Any, str] = {}
        for path, owner in module.named_modules(remove_duplicate=False):
            if type(owner).get_extra_state is not Module.get_extra_state:
                self._with_extras[path] = owner
            for place in ((d, key) for d in (owner._parameters, owner._buffers) for key in d):
                tensor, name = place[0][place[1]], f"{prefix}/{path and path + '.'}{place[1]}"
                if tensor is None or getattr(tensor, "_storage", None) in taken:
                    continue
                if is_lazy(tensor):
                    raise InvalidArgumentError(f"{quoted(name)} has no shape yet; call it first")
                if place[1] in owner._non_persistent_buffers_set:
                    self._derived[name] = place
                    continue
                self._aliases[name] = names.setdefault(_identity(tensor), name)
                self._places.setdefault(self._aliases[name], place)

    def fixed(self) -> dict[str, torch.Tensor]:
        return _tensors_at(self._places)

    def taken(self) -> set[Storage]:
        derived = _tensors_at(self._derived).values()
        return super().taken() | {x._storage for x in derived if isinstance(x, RemoteTensor)}

    def state(self) -> Any:
        return {path: part.get_extra_state() for path, part in self._with_extras.items()} or None

    def load(self, state: Any) -> None:
        for path, part in self._with_extras.items():
            part.set_extra_state(state[path])

    def prefer_names(self, specs: Specs) -> None:
        for name, first in self._aliases.items():
            if name in specs and first not in specs and first in self._places:
                self._places[name] = self._places.pop(first)

    def check(self, state: Any, specs: Specs) -> None:
        if unknown := [n for n in specs if n not in self._aliases and n not in self._derived]:
            raise self.mismatch(f"it has no tensor for {quoted(unknown[0])}")
        if set(state or ()) != set(self._with_extras):
            raise self.mismatch("other parts of it have extra state")
        for name, buffer in _tensors_at(self._derived).items():
            if buffer.is_meta and specs.get(name) != blobs.spec_of(Layout.of(buffer)):
                raise self.mismatch(f"none fits {quoted(name)}, which is on the meta device")

    def adopt(self, found: Found) -> None:
        super().adopt(found)
        for name, buffer in _tensors_at(self._derived).items():
            if buffer.is_meta:
                blob = Value(Blob(name, found.specs[name]))
                set_data(buffer, access.as_tensor(blob, buffer.dtype, buffer.shape).clone())
        self.thing.to(DEVICE)

    def start(self) -> None:
        self.thing.to(DEVICE)
        # These are written only once, for whoever makes the module on the meta device.
        self._snapshots = {name: copy_of(x) for name, x in _tensors_at(self._derived).items()}
        for name, storage in self._snapshots.items():
            blobs.bind(storage, name)


class KeptState(Kept):
    def state(self) -> Any:
        return {".class": type(self.thing).__name__, **self.thing.state_dict()}

    def load(self, state: Any) -> None:
        del state[".class"]
        self.thing.load_state_dict(state)

    def check(self, state: Any, specs: Specs) -> None:
        kind = state.get(".class") if isinstance(state, dict) else None
        if kind != type(self.thing).__name__:
            raise self.mismatch(f"they are of {quoted(str(kind or 'something else'))}")


class KeptOptimizer(KeptState):
    """It also keeps the number of its steps, and the generators as they were at the last of them.

    The count and the device's generator are tensors, so a recorded function advances them too.
    """

    def __init__(self, prefix: str, optimizer: Optimizer) -> None:
        super().__init__(prefix, optimizer)
        with torch.inference_mode(False):
            self.steps = torch.tensor(0).to(DEVICE)
            self._generator = torch.zeros(4, dtype=torch.uint64, device="cpu").to(DEVICE)
        self._cpu_generator = torch.get_rng_state()
        self._counted: Value | None = None  # It is the count's value at the last commit.
        # Recording a function runs a step that writes nothing yet, but may make state to commit.
        self._has_run = False
        self._hooks: list[Any] = []

    def fixed(self) -> dict[str, torch.Tensor]:
        return {f"{self.prefix}/steps": self.steps, f"{self.prefix}/generator": self._generator}

    def state(self) -> Any:
        return super().state() | {".shapes": self._shapes(), ".cpu_generator": self._cpu_generator}

    def scheduled(self) -> Any:
        return {"param_groups": [group | {"params": ()} for group in self.thing.param_groups]}

    def load(self, state: Any) -> None:
        self._cpu_generator, _ = state.pop(".cpu_generator"), state.pop(".shapes")
        torch.set_rng_state(self._cpu_generator)
        generator.state().copy_(self._generator)
        super().load(state)
        self._watch()

    def check(self, state: Any, specs: Specs) -> None:
        super().check(state, specs)
        if state.get(".shapes") != self._shapes():
            raise self.mismatch("its parameters have other shapes, or are in other groups")

    def start(self) -> None:
        self._generator.copy_(generator.state())
        state = tree_leaves(list(self.thing.state.values()))
        if any(isinstance(x, torch.Tensor) and x.ndim and x.is_cpu for x in state):
            self.thing.load_state_dict(self.thing.state_dict())  # It follows its parameters.
        self._watch()

    def is_torn(self) -> bool:
        """Whether its last step was cut short for good, or may have run with no answer."""
        is_unanswered = self._counted and isinstance(self._counted.place, UnavailableError)
        return bool(is_unanswered) or self.thing in stepping.torn

    def has_changed(self) -> bool:
        return self._has_run or super().has_changed()

    def has_stepped(self) -> bool:
        """Whether the record has a step since the last commit."""
        value = access.read(self.steps)
        return value.place is None and value is not self._counted

    def is_undone(self) -> bool:
        """Whether the step of the last commit has failed on the server."""
        return bool(self._counted and isinstance(self._counted.place, Error))

    def commit(self, contents: Mapping[str, torch.Tensor | bytes]) -> None:
        super().commit(contents)
        self._counted = access.read(self.steps)
        self._has_run = False
        stepping.torn.discard(self.thing)

    def note(self, steps: Mapping[Any, int]) -> None:
        self._counted = access.read(self.steps)  # The commit may yet be held back.
        if steps[self.thing] > 0:
            self._cpu_generator = torch.get_rng_state()

    def end(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        super().end()

    def _shapes(self) -> list[list[str]]:
        groups = self.thing.param_groups
        return [["x".join(map(str, x.shape)) for x in group["params"]] for group in groups]

    def _watch(self) -> None:
        self._after_load()
        if self._hooks:
            return
        self._hooks = [
            self.thing.register_step_post_hook(lambda *_: stepping.at_end(self._count)),
            self.thing.register_load_state_dict_post_hook(self._after_load),
        ]
        # A scheduler gives its optimizer a `step` of its own, which may be older than our import.
        if step := vars(self.thing).get("step"):
            self.thing.step = stepping.as_whole(step, self.thing)

    def _after_load(self, *_: object) -> None:
        self._counted = None
        stepping.torn.discard(self.thing)

    def _count(self) -> None:
        self.steps.add_(1)
        self._generator.copy_(generator.state())
        self._has_run = True


class KeptScheduler(KeptState):
    """A scheduler steps after its optimizer, whose step has been committed by then.

    So this keeps the scheduler's rhythm, in steps of the optimizer, and takes a step that was due.
    """

    def __init__(self, prefix: str, scheduler: LRScheduler) -> None:
        super().__init__(prefix, scheduler)
        self._epoch, self._period, self._since = scheduler.last_epoch, 0, 0

    def state(self) -> Any:
        return super().state() | {".period": self._period, ".since": self._since}

    def scheduled(self) -> Any:
        return self.state()

    def load(self, state: Any) -> None:
        self._period, self._since = state.pop(".period"), state.pop(".since")
        super().load(state)
        self._epoch = self.thing.last_epoch

    def catch_up(self) -> None:
        if 0 < self._period == self._since:
            self.thing.step()

    def note(self, steps: Mapping[Any, int]) -> None:
        if self._epoch != self.thing.last_epoch:
            self._epoch, self._period, self._since = self.thing.last_epoch, self._since, 0
        self._since += steps.get(self.thing.optimizer, 0)


def _identity(x: torch.Tensor) -> Any:
    return (x._storage, x._layout, x._offset) if isinstance(x, RemoteTensor) else id(x)


def _tensors_at(places: dict[str, tuple[dict[str, Any], str]]) -> dict[str, torch.Tensor]:
    return {name: x for name, (owner, key) in places.items() if (x := owner.get(key)) is not None}
