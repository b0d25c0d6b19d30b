"""Puts off the steps of schedulers, which run on this machine after each call."""

from collections.abc import Container, Iterator
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from outboard.torch._function.capture import Capture, cannot_follow
from outboard.torch._function.scope import Scope
from outboard.torch._function.slots import Item


class Schedulers:
    def __init__(self, capture: Capture, scope: Scope, made: Container[Optimizer]) -> None:
        """The optimizers that the step has `made` end with it, so their schedulers step at once."""
        self._capture, self._scope, self._made = capture, scope, made
        self.deferred: list[tuple[Any, tuple[Any, Any]]] = []  # each with its step's arguments

    def install(self) -> None:
        for kind in set(_with_subclasses(lr_scheduler.LRScheduler)):
            if "step" in vars(kind):
                self._capture.wrap(kind, "step", self._defer)
        self._capture.wrap(lr_scheduler.LRScheduler, "get_last_lr", self._last_rates)

    def require_rates(self, optimizer: Optimizer) -> None:
        """Raise if the rates should have changed by now."""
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
        self.require_rates(scheduler.optimizer)
        if scheduler.optimizer not in self._made:
            self._scope.read(Item.of(vars(scheduler), "_last_lr", "a scheduler's last rates"))
        return method(scheduler)


def _with_subclasses(kind: Any) -> Iterator[type]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _with_subclasses(subclass)
