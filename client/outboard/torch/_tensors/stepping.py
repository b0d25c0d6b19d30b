"""Makes an optimizer's step all or nothing, and a point at which the record is sent.

A step may be cut short by an exception. It may also turn out to have failed long after its Python
has run, as with a bad label. Either way none of it counts, not even a decay that needs no gradient.

A step that another step calls, as a subclass calls its parent's, is a part of the outer one.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from outboard._src.transport import interruptions
from outboard.torch._lazy import blobs, pacing, record
from outboard.torch._lazy.values import Storage, Value
from outboard.torch._tensors.tensor import RemoteTensor, set_data, view_of

# A step of each of these was cut short, and some of its writes could not be taken back.
torn: weakref.WeakSet[Optimizer] = weakref.WeakSet()

_under_way: dict[int, "_Step"] = {}  # by thread


def is_under_way(optimizer: Optimizer) -> bool:
    return any(optimizer in step.restorers for step in list(_under_way.values()))


def at_end(action: Callable[[], None]) -> None:
    """Make an action the last part of this thread's step. It runs once, even if given twice."""
    if step := _under_way.get(threading.get_ident()):
        step.last_actions[action] = None
    else:
        action()


def as_whole(method: Callable[..., Any], owner: Optimizer | None = None) -> Callable[..., Any]:
    """Wrap a class's `step`, or one that is bound to its `owner`.

    PyTorch's hooks would not do, since an exception skips them.
    """

    @functools.wraps(method)
    def step(*args: Any, **kwargs: Any) -> Any:
        if _parameters(optimizer := owner or args[0]):
            return _run(optimizer, functools.partial(method, *args, **kwargs))
        return method(*args, **kwargs)

    vars(step)["calls_the_program"] = True  # `torch.compile` must still find a step on the CPU.
    return step


# The record makes one graph of the step, so `torch.compile` has nothing to add.
@torch._disable_dynamo  # type: ignore[untyped-decorator]
def _run(optimizer: Optimizer, call: Callable[[], Any]) -> Any:
    if outer := _under_way.get(thread := threading.get_ident()):
        outer.include(optimizer)
        return call()
    step = _Step()
    try:
        _under_way[thread] = step
        step.include(optimizer)
        result = call()
        step.finish()
    except BaseException:
        step.take_back()
        raise
    finally:
        _under_way.pop(thread, None)
    del step  # It would keep the values from before the step on the server.
    pacing.after_step()
    return result


class _Step:
    def __init__(self) -> None:
        self.restorers: dict[Optimizer, Callable[[], None]] = {}
        self.last_actions: dict[Callable[[], None], None] = {}
        self._is_direct = not record.is_in_use()  # A recorded function undoes its own failures.
        with record.lock:
            self._began = record.main.position
            self._persistent = {storage: storage.value for storage in blobs.bound}
        self._own: dict[Storage, Value | None] = {}  # of the parameters and the optimizers' state

    def include(self, optimizer: Optimizer) -> None:
        if optimizer in self.restorers:
            return
        parameters = _parameters(optimizer) if self._is_direct else []
        self.restorers[optimizer] = _restorer(optimizer.state, parameters)
        for parameter in parameters:
            for x in (parameter, *optimizer.state.get(parameter, {}).values()):
                if isinstance(x, RemoteTensor):
                    self._own.setdefault(x._storage, x._storage.value)

    def finish(self) -> None:
        """Have all of the step that is still on the record fail together, if any of it does."""
        for action in self.last_actions:
            action()
        if self._is_direct:
            undo = functools.partial(_call_all, list(self.restorers.values()))
            with record.lock:  # If the step has sent the record, all that is on it is the step's.
                record.main.join(max(self._began, (record.main.round, 0)), undo)

    def take_back(self) -> None:
        """Undo the step, unless it has sent a write. Then all stays as PyTorch would leave it."""
        if not self._is_direct:
            return
        with interruptions.deferred(), record.lock:
            if can_undo := all(_is_at_hand(value, of=x) for x, value in self._own.items()):
                for storage, value in self._own.items():
                    storage.value = value
                _call_all(list(self.restorers.values()))
            if not can_undo or any(x.value is not value for x, value in self._persistent.items()):
                torn.update(self.restorers)


def _parameters(optimizer: Optimizer) -> list[RemoteTensor]:
    groups = optimizer.param_groups
    return [x for group in groups for x in group["params"] if isinstance(x, RemoteTensor)]


def _is_at_hand(value: Value | None, of: Storage) -> bool:
    """Whether a storage can have this earlier value again, since no later one has been sent."""
    later = of.value
    while later and later is not value:
        later = later.previous
    return later is value


def _restorer(state: dict[Any, Any], parameters: list[RemoteTensor]) -> Callable[[], None]:
    """Return a function that restores what a step changes on this machine."""
    views = [(x._storage, x._layout, x._offset) for x in parameters]
    entries = [dict(state.get(parameter, ())) for parameter in parameters]
    values = (x for entry in entries for x in entry.values())
    counters = [(x, x.item()) for x in values if type(x) is torch.Tensor and not x.ndim]

    def restore() -> None:
        for parameter, view, entry in zip(parameters, views, entries, strict=True):
            if getattr(parameter, "_storage", None) is not view[0]:  # The step has set `.data`.
                set_data(parameter, view_of(*view))
            state[parameter] = entry
            if not entry:
                del state[parameter]
        for counter, number in counters:
            counter.data.fill_(number)

    return restore


def _call_all(restorers: list[Callable[[], None]]) -> None:
    for restore in reversed(restorers):
        restore()
