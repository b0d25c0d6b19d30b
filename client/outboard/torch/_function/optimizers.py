"""Makes optimizers recordable: their numbers may vary, and all their state is on the device."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import ASGD, LBFGS, SGD, Optimizer, _adafactor
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from outboard._src.tracing.guards import Guard
from outboard.torch._function import counters, gradients, symbols, trees
from outboard.torch._function.capture import Capture, cannot_follow
from outboard.torch._function.schedulers import Schedulers
from outboard.torch._function.scope import Scope
from outboard.torch._function.slots import Item
from outboard.torch._tensors.tensor import DEVICE


class Optimizers:
    """Finds the optimizers that a step uses."""

    def __init__(self, capture: Capture, scope: Scope) -> None:
        self._capture, self._scope = capture, scope
        self.found: dict[Optimizer, list[dict[str, Any]]] = {}  # with their groups as they were
        self.guards: list[Guard] = []
        self._made: set[Optimizer] = set()  # These last only as long as the step.
        self.schedulers = Schedulers(capture, scope, self._made)
        self._is_zeroing = False  # Only `zero_grad` may see the groups after a scheduler's step.
        self._overridden: list[list[dict[str, Any]]] = []  # for each step that is under way

    def install(self) -> None:
        capture = self._capture
        capture.replace(Optimizer, "param_groups", property(self._get_groups, self._set_groups))
        capture.wrap(Optimizer, "zero_grad", self._zero_grad)
        capture.at_end(register_optimizer_step_pre_hook(self._before_step).remove)
        capture.at_end(register_optimizer_step_post_hook(self._after_step).remove)
        capture.at_end(self._made.clear)
        for function in (min, max):  # Python's own would need to know which number is larger.
            capture.replace(_adafactor, function.__name__, functools.partial(_either, function))

    def _get_groups(self, optimizer: Optimizer) -> Any:
        attributes = vars(optimizer)
        if "param_groups" not in attributes:
            raise AttributeError("param_groups")
        if self._is_recorded(optimizer):
            if not self._is_zeroing:
                self.schedulers.require_rates(optimizer)
            if optimizer not in self.found:
                self._follow(optimizer)
        return attributes["param_groups"]

    def _follow(self, optimizer: Optimizer) -> None:
        """Make inputs of an optimizer's floats, and guard the rest of its settings."""
        scope, attributes, name = self._scope, vars(optimizer), type(optimizer).__name__
        groups = attributes["param_groups"]
        self.found[optimizer] = [group.copy() for group in groups]
        for key in ("state", "param_groups"):
            self.guards.append(Guard(f"{name}.{key}", functools.partial(attributes.get, key)))
        for key in ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"):
            scope.watch(attributes.get(key), f"a hook of {name}")
        for index, group in enumerate(groups):
            for key, setting in group.items():
                if any(isinstance(leaf, float) for leaf in trees.flatten(setting)[0]):
                    scope.read(Item.of(group, key, f"{name}.param_groups[{index}][{key!r}]"))
            scope.watch(group["params"], f"the parameters of {name}")
        scope.watch(groups, f"{name}.param_groups", depth=2)

    def _set_groups(self, optimizer: Optimizer, groups: Any) -> None:
        if self._capture.is_active and "param_groups" not in vars(optimizer):
            self._made.add(optimizer)
        vars(optimizer)["param_groups"] = groups

    def _is_recorded(self, optimizer: Optimizer) -> bool:
        return self._capture.is_active and optimizer not in self._made

    def _zero_grad(self, method: Any, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        self._is_zeroing = True
        try:
            return gradients.zero_grad(method, optimizer, *args, **kwargs)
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
        originals = [{key: group[key] for key in ways if key in group} for group in groups]
        self._overridden.append(originals)
        for group, original in zip(groups, originals, strict=True):
            group.update({key: ways[key] for key in original})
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
            originals = self._overridden.pop()
            for group, original in zip(optimizer.param_groups, originals, strict=True):
                group.update(original)

    def _prepare(self, optimizer: Optimizer) -> None:
        """Make the state that the step would, so that the first step is recorded as any other."""
        scope, states, name = self._scope, optimizer.state, f"{type(optimizer).__name__}.state"

        def without_state(group: dict[str, Any]) -> dict[str, Any]:
            new = [x for x in group["params"] if x.grad is not None and not states.get(x)]
            return group | {"params": new}

        groups = list(map(without_state, self.found.get(optimizer, ())))
        with self._capture.outside(), torch.no_grad():
            for group in groups:
                _initialise(optimizer, group)
                for parameter in filter(states.get, group["params"]):
                    scope.put(states, parameter, states[parameter])
            for state in states.values():
                for key, x in state.items() if isinstance(state, dict) else ():
                    if type(x) is torch.Tensor and x.is_cpu and not x.ndim:
                        scope.put(state, key, x.to(DEVICE))
                        counters.with_moved_state.add(optimizer)
        scope.watch(states, name, depth=2)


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
