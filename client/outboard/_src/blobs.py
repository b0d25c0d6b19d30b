"""A workspace's blobs as tensors: traced ones inside a function, and eager ones outside."""

from collections.abc import Collection, Sequence
from typing import Any

from outboard._src import ops
from outboard._src.eager.tensor import EagerTensor, Executor
from outboard._src.temporaries import is_temporary
from outboard._src.tensor import Tensor, TracedTensor, name_in
from outboard._src.tracing.source import user_line
from outboard._src.tracing.trace import Trace, current_trace
from outboard._src.transport.remote import RemoteWorkspace
from outboard_protocol import limits
from outboard_protocol.errors import TracingError, quoted


class Blobs:
    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self.remote = executor.remote

    def __getitem__(self, name: str) -> Tensor:
        return self.read([name])[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if not (trace := current_trace()):
            self.executor.assign_blob(limits.check_name(name, "blob"), value)
        elif trace.remote.is_same(self.remote):
            trace.assign_blob(name, name_in(trace, value))
        else:
            raise _cannot_assign(trace, self.remote, name)

    def parameter(self, name: str) -> Tensor:
        return self.read([name], [name])[name]

    def read(self, names: Sequence[str], parameters: Collection[str] = ()) -> dict[str, Tensor]:
        """Return these blobs, in one round trip at most. The parameters require gradients."""
        names = [limits.check_name(name, "blob") for name in names]
        if trace := current_trace():
            if trace.remote.is_same(self.remote):
                trace.parameters.update(parameters)
                return {name: _TracedBlob(trace, name) for name in names}
            return {name: _ForeignBlob(trace, self.remote, name) for name in names}
        return self.executor.read_blobs(names, parameters)


def blob_of(value: Any) -> tuple[str, str] | None:
    """Return the names of the workspace and the blob whose whole value this is, if any."""
    if isinstance(value, _TracedBlob):
        return value._trace.remote.name, value._blob
    if isinstance(value, _ForeignBlob):
        return value._remote.name, value._blob
    if isinstance(value, EagerTensor) and value.blob and not value._bases:
        return value._executor.remote.name, value.blob
    return None


class _TracedBlob(TracedTensor):
    """A blob's value in a function. It is the only traced tensor that takes `x[key] = y`."""

    __slots__ = ("_blob", "_block")

    def __init__(self, trace: Trace, blob: str) -> None:
        super().__init__(trace, trace.read_blob(blob))
        self._blob, self._block = blob, trace.block

    def __setitem__(self, key: Any, value: Any) -> None:
        trace, blob = self._trace, self._blob
        if is_temporary(self):  # The statement is `ws[name][key] = y`.
            latest = TracedTensor(trace, trace.read_blob(blob))
            trace.assign_blob(blob, name_in(trace, ops.scatter(latest, key, value)))
        elif trace.block is self._block:
            self._name = name_in(trace, ops.scatter(self, key, value))
            trace.updates.note_blob(blob)
        else:
            raise TracingError(
                f"at {user_line()}: a branch or a loop body cannot change a tensor from outside "
                f"it; write ws[name][key] = y to change the blob {quoted(blob)}"
            )


class _ForeignBlob(TracedTensor):
    """The value of a blob of another workspace than the function's."""

    __slots__ = ("_blob", "_remote")

    def __init__(self, trace: Trace, remote: RemoteWorkspace, blob: str) -> None:
        super().__init__(trace, trace.read_foreign(remote, blob))
        self._remote, self._blob = remote, blob

    def __setitem__(self, key: Any, value: Any) -> None:
        raise _cannot_assign(self._trace, self._remote, self._blob)


def _cannot_assign(trace: Trace, other: RemoteWorkspace, blob: str) -> TracingError:
    return TracingError(
        f"at {user_line()}: a function of the workspace {quoted(trace.remote.name)} can only read "
        f"the blobs of {quoted(other.name)}, so it cannot assign {quoted(str(blob))}"
    )
