"""`outboard.torch.function`."""

import copy
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from outboard._src.job_options import JobOptions
from outboard._src.pipeline import Steps
from outboard._src.profiling.profile import Profile
from outboard.torch._function import capture, served
from outboard.torch._function.cache import Recordings
from outboard.torch._function.calls import Call
from outboard.torch._function.series import Series
from outboard.torch._lazy import record
from outboard_protocol.errors import InvalidArgumentError


class Function:
    """A step that is recorded once, backward and optimizer included. A call is one round trip."""

    def __init__(self, step: Callable[..., Any]) -> None:
        if not callable(step):
            kind = type(step).__name__
            raise InvalidArgumentError(f"outboard.torch.function takes a function, not {kind}")
        functools.update_wrapper(self, step, updated=())
        self._body = step
        self._recordings = Recordings()
        self._by_instance: dict[int, Recordings] = {}

    def __get__(self, instance: Any, owner: type | None = None) -> "Function":
        """Bind the function as a method. Each instance has its own recordings."""
        if instance is None or not inspect.isfunction(self._body):
            return self
        if (key := id(instance)) not in self._by_instance:
            weakref.finalize(instance, self._by_instance.pop, key, None).atexit = False
            self._by_instance[key] = Recordings()
        bound = copy.copy(self)
        bound._body = types.MethodType(self._body, instance)
        bound._recordings = self._by_instance[key]
        functools.update_wrapper(bound, bound._body, updated=())
        return bound

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if capture.current():  # A function that another calls becomes a part of that one.
            return self._body(*args, **kwargs)
        with record.lock:
            return self._recordings.run(self._body, Call.of(args, kwargs))[0]

    def map(self, batches: Iterable[Any]) -> Steps:
        """Call the function on each tuple of arguments, in order, with several calls in flight."""
        _require_no_capture("map")
        return Steps(Series(functools.partial(self._recordings.run, self._body), batches))

    def start(self, /, *args: Any, steps: int, every: int = 1, **kwargs: Any) -> served.Job:
        """Have the server call the function `steps` times, with these arguments each time.

        The job goes on through disconnects and restarts. It keeps the result of one step in
        `every`, and of the last. It has the same options as `outboard.Function.start`.
        """
        _require_no_capture("start")
        options, evaluating = JobOptions.take(self._body, args, kwargs, steps, every), None
        if evaluate := options.evaluate:
            body = evaluate.func
            other = body if isinstance(body, Function) else Function(body)
            evaluating = functools.partial(other._served, evaluate.args, evaluate.keywords)
        with record.lock:
            return self._served(args, kwargs).start(options, evaluating)

    def save(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Keep the function in the device's workspace, for such arguments. It does not run."""
        _require_no_capture("save")
        with record.lock:
            self._served(args, kwargs).save(name)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Measure where such a call's time and memory go. Its several runs change nothing."""
        _require_no_capture("profile")
        with record.lock:
            return self._served(args, kwargs).profile()

    def _served(self, args: Any, kwargs: Any) -> served.Served:
        return served.Served(self._body, self._recordings, Call.of(args, kwargs))


def function(step: Callable[..., Any]) -> Function:
    """Record a step at its first call, and from then on run it as one graph on the server."""
    return Function(step)


def _require_no_capture(method: str) -> None:
    if capture.current():
        raise capture.cannot_follow(f"use {method}")
