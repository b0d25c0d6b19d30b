"""A step's view of a workspace's state, and the rules on what it may change."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from outboard.errors import DtypeError, PermissionDeniedError, quoted
from outboard_kernels.program import Spec
from outboard_server.compiler.stretches import Stretch
from outboard_server.execution.residency import Stored
from outboard_server.graph.model import Function
from outboard_server.primitives import Key, Stream
from outboard_server.state.receipts import CallId
from outboard_server.state.streams import Streams


class Options(NamedTuple):
    """How to run a step. RunRequest.Step says more."""

    owner: str = ""  # of the seeded random streams
    hold: bool = False  # whether the outputs stay on the device
    dry: bool = False  # whether to commit nothing
    repeats: int = 0
    call: CallId | None = None
    brief: bool = False  # whether to run in a `BriefTurn`


class Transaction:
    def __init__(
        self,
        blobs: Mapping[str, Stored],
        streams: Streams,
        require_room: Callable[[int, str], None],
        function: Function,
        options: Options,
        read_only: bool = False,
        interludes: Sequence[Callable[[], None]] = (),
    ) -> None:
        self.blobs = blobs
        self._read_only = read_only
        self._interludes = interludes
        self._streams = streams
        self._require_room = require_room
        self._function = function
        self._options = options

    def stream(self, stream: Stream) -> Stored:
        return self._streams.get(stream, self._options.owner)

    def pause(self) -> None:
        for interlude in tuple(self._interludes):
            interlude()

    def to_be_replaced(self, last: Stretch, specs: list[Spec]) -> list[Stored | None]:
        if self._options.dry:
            return [None] * len(last.stores)
        find = self.blobs.get
        old = [find(key) if type(key) is str else self._stream_or_none(key) for key in last.stores]
        if self._read_only or [tensor and tensor.spec for tensor in old] != specs:
            growth = 0
            for key, blob, new, origin in zip(
                last.stores, old, specs, last.origins or (), strict=True
            ):
                if isinstance(key, str) and (self._read_only or not blob or blob.spec != new):
                    growth += stored_bytes(key, new) - (stored_bytes(key, blob.spec) if blob else 0)
                    self._require_allowed(key, blob, new, origin)
            if growth > 0:
                self._require_room(growth, "the run")
        return old

    def keep_streams(self, changes: Mapping[Key, Stored]) -> None:
        for key, new in changes.items():
            if isinstance(key, Stream) and not self._options.dry:
                self._streams.set(key, self._options.owner, new)

    def _stream_or_none(self, key: Key) -> Stored | None:
        return self.stream(key) if isinstance(key, Stream) else None

    def _require_allowed(self, name: str, old: Stored | None, new: Spec, origin: str) -> None:
        if self._read_only:
            raise PermissionDeniedError(
                f"{origin}: cannot assign {quoted(name)} in a workspace that is shared with you "
                "only for reading; fork it to train"
            )
        # It is nearly always an accident of promotion, and would lose or waste bits.
        if old and old.spec.dtype != new.dtype and not self._function.may_change_dtypes:
            raise DtypeError(
                f"{origin}: would change the blob {quoted(name)} from {old.spec.dtype} to "
                f"{new.dtype}; cast the new value, or feed the blob anew"
            )


def stored_bytes(name: str, spec: Spec) -> int:
    """What a blob counts for in quotas. Even an empty one takes something."""
    return spec.nbytes + len(name) + 256
