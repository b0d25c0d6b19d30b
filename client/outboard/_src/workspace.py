"""Workspaces: named sets of blobs that live on the server."""

import functools
import sys
from collections.abc import Callable
from typing import Any, Self, overload

import numpy as np

from outboard._src import modes, ops, saved
from outboard._src.durability import DurabilityMethods
from outboard._src.eager.executor import Executor
from outboard._src.eager.fetching import refuse_write_to_copy
from outboard._src.eager.tensor import EagerTensor
from outboard._src.function import Function
from outboard._src.jobs import JobMethods
from outboard._src.models.methods import ModelMethods
from outboard._src.ops.arguments import integer
from outboard._src.sharing import SharingMethods
from outboard._src.tensor import Tensor, TracedTensor, apply_many, entered_executors, name_in
from outboard._src.tracing.source import user_line
from outboard._src.tracing.trace import Trace, current_trace
from outboard._src.transport.remote import RemoteWorkspace
from outboard_protocol import limits, wire
from outboard_protocol.errors import TracingError, quoted


class Workspace(SharingMethods, DurabilityMethods, JobMethods, ModelMethods):
    """From `Client.workspace`. It outlives the client, and other clients may use it at once."""

    def __init__(self, remote: RemoteWorkspace) -> None:
        self._remote = remote
        self._executor = Executor(remote)

    @property
    def name(self) -> str:
        return self._remote.name

    def feed(self, name: str, array: Any) -> None:
        """Create or replace a blob."""
        self._require_untraced("feed", "ws[name] = value")
        self._remote.feed(name, wire.as_array(array))

    def fetch(self, name: str, index: Any = None) -> np.ndarray:
        """A blob's value as a new array or, with an index such as `np.s_[:10]`, only that part."""
        self._require_untraced("fetch", "ws[name]")
        refuse_write_to_copy(sys._getframe(1))
        if index is None:
            return self._remote.fetch(name)
        return self.function(lambda: self[name][index])()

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
        make = functools.partial(Function, self._executor, tf32=tf32, timeout=timeout)
        return make if body is None else make(body)

    def load_function(self, name: str) -> Function:
        """A function that any client has saved here. It follows a later save under that name."""
        return self.function(saved.Handle(self._remote, name, self))

    def functions(self) -> list[str]:
        """The names of the saved functions."""
        return saved.names(self._remote)

    def delete_function(self, name: str) -> None:
        saved.delete(self._remote, name)

    def seed(self, value: int) -> None:
        """Restart the stream that unseeded random operations draw on."""
        with self:
            apply_many("outboard.Seed", 0, value=integer(value, "the seed"))

    def tensor(self, array: Any, dtype: Any = None, *, requires_grad: bool = False) -> EagerTensor:
        """An eager tensor with a copy of the array. It is freed when it is dropped."""
        self._require_untraced("tensor", "ob.asarray")
        with self, modes.no_grad():
            tensor = ops.asarray(array.numpy() if isinstance(array, Tensor) else array, dtype)
        assert isinstance(tensor, EagerTensor)
        return tensor.requires_grad_(requires_grad)

    def parameter(self, name: str) -> Tensor:
        """`ws[name]` as something to train: outside a function, it requires a gradient."""
        tensor = self[name]
        if isinstance(tensor, EagerTensor):
            tensor.requires_grad_(blob=name)
        return tensor

    def __getitem__(self, name: str) -> Tensor:
        """A blob's present value, which stays as it is when the blob is assigned."""
        if trace := self._trace():
            return TracedTensor(trace, trace.read_blob(name))
        held = self._executor.read_blob(limits.check_name(name, "blob"))
        return EagerTensor(self._executor, held, blob=name)

    def __setitem__(self, name: str, value: Any) -> None:
        if trace := self._trace():
            trace.assign_blob(name, name_in(trace, value))
        else:
            self._executor.assign_blob(limits.check_name(name, "blob"), value)

    def __contains__(self, name: str) -> bool:
        return bool(self._remote.blobs([name]))

    def __enter__(self) -> Self:
        """Within, eager operations that have no tensor operand run here."""
        entered_executors.set((*entered_executors.get(), self._executor))
        return self

    def __exit__(self, *_: object) -> None:
        entered_executors.set(entered_executors.get()[:-1])

    def __repr__(self) -> str:
        return f"<Workspace {self.name!r}>"

    def _trace(self) -> Trace | None:
        trace = current_trace()
        if trace and not trace.remote.is_same(self._remote):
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
