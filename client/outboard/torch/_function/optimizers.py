"""Makes optimizers recordable: their numbers may vary, and all their state is on the device."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import ASGD, LBFGS, SGD, Optimizer, _adafactor, lr_scheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from outboard._src.tracing.guards import Guard
from outboard.torch._function import capture as captures
from outboard.torch._function import symbols, trees
from outboard.torch._function.capture import Capture, cannot_follow
from outboard.torch._function.scope import Scope
from outboard.torch._function.slots import Item
from outboard.torch._lazy import dtypes, record, sending
from outboard.torch._tensors import access
from outboard.torch._tensors.tensor import DEVICE, RemoteTensor

_COUNTERS = ("step", "mu_product")  # PyTorch keeps these on the CPU, and reads them at each step.

# While an optimizer steps directly, this has the device's counters: each with its dict and its key.
_set_aside: weakref.WeakKeyDictionary[Optimizer, list[tuple[dict[str, Any], str, RemoteTensor]]]
_set_aside = weakref.WeakKeyDictionary()
_with_moved_state: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def _counters_to_cpu(optimizer: Optimizer, *_: object) -> None:
    """Spare a direct step a round trip for each counter that a recorded step has moved."""
    if captures.current():
        return
    is_capturable = any(x.get("capturable") or x.get("fused") for x in optimizer.param_groups)
    is_known = hasattr(optimizer, "_init_group") or optimizer in _with_moved_state
    if is_capturable or not is_known:
        return
    states = [state for state in optimizer.state.values() if isinstance(state, dict)]
    entries = [(state, key, state.get(key)) for state in states for key in _COUNTERS]
    found = [(s, key, x) for s, key, x in entries if isinstance(x, RemoteTensor) and not x.ndim]
    if found:
        with record.lock:
            arrays = sending.fetch_all([access.read(counter) for _, _, counter in found])
        for (state, key, _), array in zip(found, arrays, strict=True):
            state[key] = dtypes.as_cpu_tensor(array.copy())
        _set_aside[optimizer] = found


def counters_to_device(optimizer: Optimizer) -> None:
    for state, key, counter in _set_aside.pop(optimizer, ()):
        if key in state:
            state[key] = counter.copy_(state[key])


register_optimizer_step_pre_hook(_counters_to_cpu)


class Optimizers:
    """Finds the optimizers that a step uses, and puts off its schedulers' steps."""

    def __init__(self, capture: Capture, scope: Scope) -> None:
        self._capture, self._scope = capture, scope
        self.found: dict[Optimizer, list[dict[str, Any]]] = {}  # with their groups as they were
        self.guards: list[Guard] = []
        self.deferred: list[tuple[Any, tuple[Any, Any]]] = []
        self._made: set[Optimizer] = set()  # These last only as long as the step.
        self._is_zeroing = False  # Only `zero_grad` may see the groups after a scheduler's step.
        self._overridden: list[list[dict[str, Any]]] = []  # for each step that is under way

    def install(self) -> None:
        capture = self._capture
        capture.replace(Optimizer, "param_groups", property(self._get_groups, self._set_groups))
        capture.wrap(Optimizer, "zero_grad", self._zero_grad)
        capture.at_end(register_optimizer_step_pre_hook(self._before_step).remove)
        capture.at_end(register_optimizer_step_post_hook(self._after_step).remove)
        capture.at_end(self._made.clear)
        for kind in set(_with_subclasses(lr_scheduler.LRScheduler)):
            if "step" in vars(kind):
                capture.wrap(kind, "step", self._defer)
        capture.wrap(lr_scheduler.LRScheduler, "get_last_lr", self._last_rates)
        for function in (min, max):  # Python's own would need to know which number is larger.
            capture.replace(_adafactor, function.__name__, functools.partial(_either, function))

    def _get_groups(self, optimizer: Optimizer) -> Any:
        attributes, name = vars(optimizer), type(optimizer).__name__
        if "param_groups" not in attributes:
            raise AttributeError("param_groups")
        groups = attributes["param_groups"]
        if self._is_recorded(optimizer) and not self._is_zeroing:
            self._require_rates(optimizer)
        if self._is_recorded(optimizer) and optimizer not in self.found:
            self.found[optimizer] = [group.copy() for group in groups]
            for key in ("state", "param_groups"):
                self.guards.append(Guard(f"{name}.{key}", functools.partial(attributes.get, key)))
            for key in ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"):
                self._scope.watch(attributes.get(key), f"a hook of {name}")
            for index, group in enumerate(groups):
                for key, setting in group.items():
                    if any(isinstance(leaf, float) for leaf in trees.flatten(setting)[0]):
                        self._scope.read(
                            Item.of(group, key, f"{name}.param_groups[{index}][{key!r}]")
                        )
                self._scope.watch(group["params"], f"the parameters of {name}")
            self._scope.watch(groups, f"{name}.param_groups", depth=2)
        return groups

    def _set_groups(self, optimizer: Optimizer, groups: Any) -> None:
        if self._capture.is_active and "param_groups" not in vars(optimizer):
            self._made.add(optimizer)
        vars(optimizer)["param_groups"] = groups

    def _is_recorded(self, optimizer: Optimizer) -> bool:
        return self._capture.is_active and optimizer not in self._made

    def _zero_grad(self, method: Any, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        self._is_zeroing = True
        parameters = (x for group in optimizer.param_groups for x in group["params"])
        try:
            return self._scope.zero_grad(parameters, method, optimizer, *args, **kwargs)
        finally:
            self._is_zeroing = False

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if not self._is_recorded(optimizer):
            return None
        if isinstance(optimizer, LBFGS):
            raise cannot_follow("use LBFGS, which decides in Python how to go on; call it directly")
        # These settings give the same results as the others, which would need plain numbers.
        ways = {"foreach": False, "fused": False}
        if isinstance(optimizer, ASGD):
            ways["capturable"] = True
        groups = optimizer.param_groups
        self._overridden.append(
            [{key: group[key] for key in ways if key in group} for group in groups]
        )
        for group, overridden in zip(groups, self._overridden[-1], strict=True):
            group.update({key: ways[key] for key in overridden})
        if not callable(closure := args[1] if len(args) > 1 else kwargs.get("closure")):
            return self._prepare(optimizer)

        def closure_then_prepare() -> Any:
            loss = closure()
            self._prepare(optimizer)
            return loss

        if len(args) > 1:
            return (optimizer, closure_then_prepare, *args[2:]), kwargs
        return args, kwargs | {"closure": closure_then_prepare}

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if self._is_recorded(optimizer):
            for group, overridden in zip(
                optimizer.param_groups, self._overridden.pop(), strict=True
            ):
                group.update(overridden)

    def _prepare(self, optimizer: Optimizer) -> None:
        """Make the state that the step would, so that the first step is recorded as any other."""
        scope, states, name = self._scope, optimizer.state, f"{type(optimizer).__name__}.state"
        groups = [
            group
            | {"params": [x for x in group["params"] if x.grad is not None and not states.get(x)]}
            for group in self.found.get(optimizer, ())
        ]
        with self._capture.outside(), torch.no_grad():
            for group in groups:
                _initialise(optimizer, group)
                for parameter in filter(states.get, group["params"]):
                    scope.put(states, parameter, states[parameter])
            for state in states.values():
                for key, x in state.items() if isinstance(state, dict) else ():
                    if type(x) is torch.Tensor and x.is_cpu and not x.ndim:
                        scope.put(state, key, x.to(DEVICE))
                        _with_moved_state.add(optimizer)
        scope.watch(states, name, depth=2)

    def _require_rates(self, optimizer: Optimizer) -> None:
        if any(scheduler.optimizer is optimizer for scheduler, _ in self.deferred):
            raise cannot_follow(
                "use a rate after scheduler.step(); put that last, or outside the function"
            )

    def _defer(self, method: Any, scheduler: Any, /, *args: Any, **kwargs: Any) -> None:
        if scheduler.optimizer in self._made:
            method(scheduler, *args, **kwargs)
        else:
            self.deferred.append((scheduler, (args, kwargs)))

    def _last_rates(self, method: Any, scheduler: Any) -> Any:
        self._require_rates(scheduler.optimizer)
        if scheduler.optimizer not in self._made:
            self._scope.read(Item.of(vars(scheduler), "_last_lr", "a scheduler's last rates"))
        return method(scheduler)


def _initialise(optimizer: Any, group: dict[str, Any]) -> None:
    make = getattr(optimizer, "_init_group", None)
    if isinstance(optimizer, SGD):
        # Without dampening, the first step gives the same as one from a momentum of zero.
        for parameter in group["params"] if group["momentum"] and not group["dampening"] else ():
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    elif make and make.__module__.startswith("torch.optim"):
        lists = len(inspect.signature(make).parameters) - 1
        make(group, *[[] for _ in range(lists)])


def _either(function: Callable[..., Any], *numbers: Any) -> Any:
    is_symbolic = any(map(symbols.symbol_of, numbers))
    return symbols.apply(function, *numbers) if is_symbolic else function(*numbers)


def _with_subclasses(kind: Any) -> Iterator[type]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _with_subclasses(subclass)
