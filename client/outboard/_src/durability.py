"""The methods of a workspace that save and restore it."""

import datetime
import secrets
import warnings
from typing import TYPE_CHECKING, Any, NamedTuple

from outboard._src.transport.remote import RemoteWorkspace
from outboard_protocol import limits
from outboard_protocol.errors import CheckpointNotFoundError, escaped
from outboard_protocol.v1 import snapshots_pb2 as pb
from outboard_protocol.v1.snapshots_pb2_grpc import SnapshotsStub


class Checkpoint(NamedTuple):
    name: str
    created: datetime.datetime
    nbytes: int


class DurabilityMethods:
    _remote: RemoteWorkspace

    def save(self) -> None:
        """Return when all changes so far are safe on the server's disk."""
        self._require_untraced("save", "it outside")
        _call(self._remote, "SaveWorkspace", pb.SaveWorkspaceRequest())

    def checkpoint(self, name: str, *, replace: bool = False) -> None:
        """Save, and keep the blobs, functions, models and random streams under a name.

        A name that is taken is refused, unless you ask to `replace` that checkpoint.
        """
        self._require_untraced("checkpoint", "it outside")
        request = pb.CreateCheckpointRequest(
            name=_named(name).name, replace=bool(replace), id=secrets.token_hex(12)
        )
        _call(self._remote, "CreateCheckpoint", request)

    def checkpoints(self) -> list[Checkpoint]:
        """The oldest first. One that cannot be read gets a warning instead."""
        listed = _call(self._remote, "ListCheckpoints", pb.ListCheckpointsRequest())
        for problem in map(escaped, listed.problems):
            warnings.warn(f"a checkpoint cannot be read: {problem}", RuntimeWarning, stacklevel=2)
        return [
            Checkpoint(c.name, datetime.datetime.fromtimestamp(c.created, datetime.UTC), c.bytes)
            for c in listed.checkpoints
        ]

    def restore(self, name: str) -> None:
        """Replace all blobs, functions, models and random streams with a checkpoint's."""
        self._require_untraced("restore", "it outside")
        _call(self._remote, "RestoreCheckpoint", _named(name))

    def delete_checkpoint(self, name: str) -> None:
        self._require_untraced("delete_checkpoint", "it outside")
        request, gone = _named(name), CheckpointNotFoundError
        self._remote.call(SnapshotsStub, "DeleteCheckpoint", request, waits=True, gone=gone)

    if TYPE_CHECKING:

        def _require_untraced(self, method: str, instead: str) -> None: ...


def _named(checkpoint: str) -> pb.CheckpointName:
    return pb.CheckpointName(name=limits.check_name(checkpoint, "checkpoint"))


def _call(remote: RemoteWorkspace, method: str, request: Any) -> Any:
    return remote.call(SnapshotsStub, method, request, waits=True)
