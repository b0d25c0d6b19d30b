"""A run's view of a workspace's state, and the rules on what it may change."""

import contextlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

from outboard_kernels.program import Spec
from outboard_protocol.errors import DtypeError, PermissionDeniedError, quoted
from outboard_server.compiler.graph.model import Module
from outboard_server.compiler.primitives import Key, RandomStream
from outboard_server.compiler.segments import Segment
from outboard_server.execution.outputs import Outputs
from outboard_server.execution.residency import ManagedTensor
from outboard_server.execution.scheduling.callers import current_caller
from outboard_server.state import streams
from outboard_server.state.changes import Change
from outboard_server.state.contents import stored_bytes
from outboard_server.state.receipts import CallId
from outboard_server.state.streams import Streams
from outboard_server.state.workspace import Workspace

# Given the change that a run makes and its outputs, it adds what must be committed with them.
Complete = Callable[[Change, Outputs], Change]


class Options(NamedTuple):
    """How to run a step. RunRequest.Step says more."""

    owner: str = ""  # of the seeded random streams
    hold: bool = False  # whether the outputs stay on the device
    dry: bool = False  # whether to commit nothing
    repeats: int = 0
    call: CallId | None = None
    brief: bool = False  # whether to run in a `InlineSlice`


class Transaction:
    """A writer's run, in the workspace's order."""

    def __init__(
        self, workspace: Workspace, module: Module, options: Options, complete: Complete
    ) -> None:
        self.blobs = workspace.contents.blobs
        self._workspace = workspace
        self._module = module
        self._options = options
        self._complete = complete
        self._assigns = False
        self._drawn: Streams = {}
        self._growth = self._paid = 0

    def stream(self, stream: RandomStream) -> ManagedTensor:
        if (key := streams.key_of(stream, self._options.owner)) is None:
            return streams.start_of(stream)
        if (state := self._workspace.contents.streams.get(key)) is None:
            # It is kept even if this run commits nothing, so that the next one draws the same.
            state = streams.start_of(stream)
            self._workspace.commit(Change(streams={key: state}, is_revision=False))
        self._drawn[key] = state
        return state

    def to_be_replaced(
        self, last: Segment, specs: list[Spec], paid: int
    ) -> list[ManagedTensor | None]:
        self._assigns = not self._options.dry and any(type(key) is not int for key in last.stores)
        if not self._assigns:
            return [None] * len(last.stores)
        find = self.blobs.get
        old = [find(key) if type(key) is str else self._stream_or_none(key) for key in last.stores]
        if [tensor and tensor.spec for tensor in old] != specs:
            self._growth, self._paid = self._weigh(last, old, specs), paid
            self._workspace.admit(self._growth, "the run", paid)  # rather than after all the work
        return old

    def committing(self) -> contextlib.AbstractContextManager[object]:
        return self if self._assigns else contextlib.nullcontext()

    def __enter__(self) -> None:
        self._workspace.lock.acquire()
        try:
            self._workspace.admit(self._growth, "the run", self._paid)
        except BaseException:
            self._workspace.lock.release()
            raise

    def __exit__(self, *_: object) -> None:
        self._workspace.lock.release()

    def commit(self, changes: Mapping[Key, ManagedTensor], outputs: Outputs) -> None:
        change = _NO_CHANGE
        if self._assigns:
            blobs = {name: new for name, new in changes.items() if isinstance(name, str)}
            drawn = {key: changes.get(key[1], state) for key, state in self._drawn.items()}
            change = Change(blobs, drawn)
        if (change := self._complete(change, outputs)) is not _NO_CHANGE:
            self._workspace.commit(change)

    def _stream_or_none(self, key: Key) -> ManagedTensor | None:
        return self.stream(key) if isinstance(key, RandomStream) else None

    def _weigh(self, last: Segment, old: list[ManagedTensor | None], specs: list[Spec]) -> int:
        """The bytes that the stores add to the workspace. Each counts, even if it is an alias."""
        growth = 0
        for name, blob, new, origin in zip(
            last.stores, old, specs, last.origins or (), strict=True
        ):
            if isinstance(name, str):
                growth += stored_bytes(name, new) - (stored_bytes(name, blob.spec) if blob else 0)
                # It is nearly always an accident of promotion, and would lose or waste bits.
                if blob and blob.spec.dtype != new.dtype and not self._module.may_change_dtypes:
                    raise DtypeError(
                        f"{origin}: would change the blob {quoted(name)} from {blob.spec.dtype} to "
                        f"{new.dtype}; cast the new value, or feed the blob anew"
                    )
        return growth


_NO_CHANGE = Change(is_revision=False)


class ReadOnlyTransaction:
    """A reader's run, on the blobs as they were at its start and on streams of the reader's own.

    It needs no place in the workspace's order, so it neither waits for writers nor delays them.
    """

    def __init__(self, workspace: Workspace, module: Module, options: Options) -> None:
        user = current_caller.get().account.user
        self._streams = workspace.readers_streams.setdefault(user, {})
        self._options = options
        with workspace.lock:
            workspace.require_current(module)
            blobs = workspace.contents.blobs
            read = {name: blobs[name] for name in module.blobs_read if name in blobs}
            # If one is missing, the others' names serve for a hint.
            self.blobs = read if len(read) == len(module.blobs_read) else blobs.copy()
            self.revision_id = workspace.history.revision_id
            self.lease = workspace.lease(read.values())

    def stream(self, stream: RandomStream) -> ManagedTensor:
        if (key := streams.key_of(stream, self._options.owner)) is None:
            return streams.start_of(stream)
        streams.keep(self._streams, key, self._streams.get(key) or streams.start_of(stream))
        return self._streams[key]

    def to_be_replaced(
        self, last: Segment, specs: list[Spec], paid: int
    ) -> list[ManagedTensor | None]:
        if self._options.dry:
            return [None] * len(last.stores)
        for name, origin in zip(last.stores, last.origins or (), strict=True):
            if isinstance(name, str):
                raise PermissionDeniedError(
                    f"{origin}: cannot assign {quoted(name)} in a workspace that is shared with "
                    "you only for reading; fork it to train"
                )
        return [self.stream(key) if isinstance(key, RandomStream) else None for key in last.stores]

    def committing(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def commit(self, changes: Mapping[Key, ManagedTensor], outputs: Outputs) -> None:
        for stream, state in () if self._options.dry else changes.items():
            if isinstance(stream, RandomStream) and (
                key := streams.key_of(stream, self._options.owner)
            ):
                streams.keep(self._streams, key, state)
