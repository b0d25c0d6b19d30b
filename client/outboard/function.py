"""Python functions that are traced once and then run on the server."""

import functools
import itertools
import secrets
from collections.abc import Callable, Iterable
from typing import Any

from outboard.errors import Error, InvalidArgumentError, TracingError
from outboard.pipeline import Steps
from outboard.tracing.cache import TraceCache
from outboard.tracing.calls import Call
from outboard.tracing.trace import current_trace
from outboard.transport.remote import RemoteWorkspace, check_timeout


class Function:
    """What `@ws.function` makes. Arrays go in and come out, and a call is one round trip."""

    def __init__(
        self, remote: RemoteWorkspace, body: Callable[..., Any], tf32: bool, timeout: float | None
    ) -> None:
        if not callable(body):
            raise InvalidArgumentError(f"ws.function takes a function, not {type(body).__name__}")
        functools.update_wrapper(self, body, updated=())
        self._body = body
        self._traces = TraceCache(remote, body, tf32)
        self._step_fields = {
            "timeout": remote.timeout if timeout is None else check_timeout(timeout),
            "owner": secrets.token_hex(12),  # of the streams of its seeded operators
        }

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current_trace():  # called by another function, whose graph it becomes a part of
            return self._body(*args, **kwargs)
        call = Call.of(args, kwargs)
        for attempts in itertools.count(1):
            traced = self._traces.get(call)
            answer = self._traces.remote.run(traced.handle, call.feeds, **self._step_fields)
            if not isinstance(answer, Error):
                return traced.result(answer)
            if not self._traces.recover(call, traced, answer, attempts):
                raise answer

    def map(self, batches: Iterable[Any]) -> Steps:
        """Call the function on each tuple of arguments, in order, with several calls in flight."""
        if current_trace():
            raise TracingError("map cannot be used inside a traced function")
        return Steps(self._traces, batches, self._step_fields)
