"""Workspaces: named sets of blobs that live on the server."""

import functools
from collections.abc import Callable
from typing import Any, overload

import numpy as np

from outboard import wire
from outboard.errors import TracingError, quoted
from outboard.function import Function
from outboard.models.methods import ModelMethods
from outboard.tensor import Tensor, name_in
from outboard.tracing.source import user_line
from outboard.tracing.trace import Trace, current_trace
from outboard.transport.remote import RemoteWorkspace


class Workspace(ModelMethods):
    """From `Client.workspace`. It outlives the client, and other clients may use it at once."""

    def __init__(self, remote: RemoteWorkspace) -> None:
        self._remote = remote

    @property
    def name(self) -> str:
        return self._remote.name

    def feed(self, name: str, array: Any) -> None:
        """Create or replace a blob."""
        self._require_untraced("feed", "ws[name] = value")
        self._remote.feed(name, wire.as_array(array))

    def fetch(self, name: str) -> np.ndarray:
        """A blob's value, as a new array."""
        self._require_untraced("fetch", "ws[name]")
        return self._remote.fetch(name)

    def blobs(self) -> dict[str, wire.TensorSpec]:
        """Each blob's dtype and shape, by name."""
        return self._remote.blobs()

    def delete(self, name: str) -> None:
        """Delete a blob."""
        self._require_untraced("delete", "it outside")
        self._remote.delete_blob(name)

    @overload
    def function(
        self, body: Callable[..., Any], /, *, tf32: bool = False, timeout: float | None = None
    ) -> Function: ...

    @overload
    def function(
        self, /, *, tf32: bool = False, timeout: float | None = None
    ) -> Callable[[Callable[..., Any]], Function]: ...

    def function(self, body: Any = None, /, *, tf32: bool = False, timeout: Any = None) -> Any:
        """Decorate a function, so that it is traced into a graph and runs on the server.

        `tf32` lets a GPU round float32 operands of matrix products and convolutions for speed.
        A call that takes more than `timeout` seconds is stopped.
        """
        make = functools.partial(Function, self._remote, tf32=tf32, timeout=timeout)
        return make if body is None else make(body)

    def __getitem__(self, name: str) -> Tensor:
        trace = self._trace("ws.fetch(name)")
        return Tensor(trace, trace.read_blob(name))

    def __setitem__(self, name: str, value: Any) -> None:
        trace = self._trace("ws.feed(name, array)")
        trace.assign_blob(name, name_in(trace, value))

    def __contains__(self, name: str) -> bool:
        return name in self.blobs()

    def __repr__(self) -> str:
        return f"<Workspace {self.name!r}>"

    def _trace(self, instead: str) -> Trace:
        trace = current_trace()
        if trace is None:
            raise TracingError(f"ws[name] works only inside a @ws.function; use {instead} here")
        if not trace.remote.is_same(self._remote):
            raise TracingError(
                f"at {user_line()}: a function of the workspace {quoted(trace.remote.name)} "
                f"cannot use the blobs of {quoted(self.name)}"
            )
        return trace

    def _require_untraced(self, method: str, instead: str) -> None:
        if (trace := current_trace()) and trace.remote.is_same(self._remote):
            raise TracingError(
                f"at {user_line()}: inside a function, ws.{method} would happen only once, while "
                f"tracing; use {instead}"
            )
