"""What becomes of values when the device leaves its workspace, or the server loses them."""

import bisect
import contextlib
import gc
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from outboard._src.transport.remote import RemoteWorkspace
from outboard._src.transport.remote_graph import RemoteGraph
from outboard._src.transport.session import Held
from outboard._src.workspace import Workspace
from outboard.torch._lazy import blobs, box, failures, record
from outboard.torch._lazy.values import Blob, Storage, Value
from outboard_protocol import graph as graphs
from outboard_protocol import wire
from outboard_protocol.errors import (
    BlobNotFoundError,
    CancelledError,
    Error,
    PermissionDeniedError,
    RolledBackError,
    TensorNotFoundError,
    UnavailableError,
    UnsupportedError,
    WorkspaceNotFoundError,
)
from outboard_protocol.graph import Graph, Input

OUTAGES = (RolledBackError, TensorNotFoundError, UnavailableError, WorkspaceNotFoundError)
GONE = (*OUTAGES, BlobNotFoundError, PermissionDeniedError)


def abandon(storages: Collection[Storage]) -> None:
    """Drop the values of these storages and what only they need, so that none of it travels."""
    cause = CancelledError("persist was interrupted before it gave the tensor its blob's value")
    for storage in storages:
        blobs.lose(storage, cause)
    needed: set[object] = set()
    kept = []
    for instruction in reversed(record.main.instructions):
        if any(value.storage or value in needed for value in instruction.results):
            kept.append(instruction)
            needed.update(instruction.operands, (value.previous for value in instruction.results))
    record.main.start_again(kept[::-1])


def move(workspace: Workspace, with_blobs: bool) -> bool:
    """Go to another workspace, by way of this machine. Return whether any value is lost."""
    is_whole = True
    if present := box.present():
        values = _values_at(Held, Blob)
        if present._remote.connection.address != workspace._remote.connection.address:
            cause = UnsupportedError("it showed a blob on the server that the device has left")
            _drop([value for value in values if value.is_foreign], cause)
        values = [value for value in values if not value.is_foreign]
        for kind in (Held, Blob) if with_blobs else (Held,):
            is_whole &= _bring_back(present._remote, [x for x in values if type(x.place) is kind])
    box.replace(workspace)
    return not is_whole


def _bring_back(remote: RemoteWorkspace, values: list[Value]) -> bool:
    count = len(values)
    try:
        try:
            arrays = _fetch(remote, values)
        except (RolledBackError, TensorNotFoundError) as error:
            _lose(_missing(remote), error)
            values = [value for value in values if isinstance(value.place, Held | Blob)]
            arrays = _fetch(remote, values)
    except GONE as error:
        _lose(values, error)
        return False
    for value, array in zip(values, arrays, strict=True):
        value.place = array
    return len(values) == count


def is_outage(error: Error) -> bool:
    """Whether the error is about the device's server or workspace, and not about a foreign blob."""
    if isinstance(error, WorkspaceNotFoundError) and blobs.foreign_workspaces:
        with contextlib.suppress(*OUTAGES):
            box.workspace().blobs()
            return False
    return isinstance(error, OUTAGES)


def recover(error: Error, wanted: Sequence[Value]) -> bool:
    """Take in the outage that a send has met. Return whether the send can go on regardless."""
    if not ((present := box.present()) and is_outage(error)):
        return False
    is_own_server = box.is_private() and present._remote.connection.is_embedded
    if isinstance(error, UnavailableError) and not is_own_server:
        _explain(error, "the tensors of the device 'outboard' are out of reach")
        return False  # The server may yet come back with them.
    count, bound = len(record.main.instructions), list(blobs.bound)
    if isinstance(error, RolledBackError | TensorNotFoundError):
        _lose(_missing(present._remote), error)
    else:
        _lose(_values_at(Held, Blob), error)
        if box.is_private():
            box.replace(None)
    if wanted:
        has_lost_work = any(isinstance(value.place, Error) for value in wanted)
    else:  # The send is for the whole record.
        has_lost_work = len(record.main.instructions) < count
    for storage in bound:  # What was on its way to a blob is a part of the step that is lost.
        if storage.blob:
            blobs.adopt(storage, storage.blob.name)
    box.tell_of_loss()
    # A private workspace is made anew, but not one that the program has given.
    lacks_workspace = box.present() and isinstance(error, WorkspaceNotFoundError)
    return not (has_lost_work or bound or lacks_workspace)


def _lose(values: Iterable[Value], error: Error) -> None:
    _explain(error, "the device 'outboard' has lost the tensors that were on its server")
    _drop(values, error)


def _drop(values: Iterable[Value], error: Error) -> None:
    """Give the error to these values, and to all that the record would compute from them."""
    cause, kept = failures.for_keeping(error), []
    for value in values:
        value.place = cause if value.copy is None else value.copy
    for instruction in record.main.instructions:
        if any(type(x) is Value and isinstance(x.place, Error) for x in instruction.operands):
            for result in instruction.results:
                result.place = cause
        else:
            kept.append(instruction)
    record.main.start_again(kept)


def _explain(error: Error, what: str) -> None:
    error.args = (
        f"{what}: {error}. Only what outboard.torch.persist keeps outlasts a server, and a script "
        "that runs again resumes from that",
    )


def _values_at(*kinds: type) -> list[Value]:
    """Return the live values with such a place. A register of them would slow every operator."""
    gc.unfreeze()  # The search would miss all that the program has frozen.
    gc.collect()
    return [x for x in gc.get_objects() if type(x) is Value and type(x.place) in kinds]


def _missing(remote: RemoteWorkspace) -> list[Value]:
    """Return the held values that the server lacks. Those are the oldest, up to its restart."""

    def exists(value: Value) -> bool:
        try:
            RemoteGraph(remote, lambda: graphs.encode(probe)).run([value.place])  # type: ignore[list-item]
        except (RolledBackError, TensorNotFoundError):
            return False
        return True

    probe = Graph([Input("held")], [], [])
    values = sorted(_values_at(Held), key=lambda value: value.place.number)  # type: ignore[union-attr]
    return values[: bisect.bisect_left(values, True, key=exists)]


def _fetch(remote: RemoteWorkspace, values: Sequence[Value]) -> list[np.ndarray]:
    graph, held = Graph(), []
    for k, value in enumerate(values):
        if isinstance(value.place, Blob):
            graph.outputs.append(wire.BLOB_PREFIX + value.place.name)
        elif isinstance(value.place, Held):
            graph.inputs.append(Input(name := f"held{k}"))
            graph.outputs.append(name)
            held.append(value.place)
    return RemoteGraph(remote, lambda: graphs.encode(graph)).run(held) if values else []
