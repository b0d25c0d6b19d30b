"""Workspaces: named sets of blobs that live on the server."""

import datetime
import functools
import secrets
import sys
import warnings
from collections.abc import Callable, Iterable
from types import EllipsisType
from typing import Any, Literal, NamedTuple, Self, overload

import numpy as np

from outboard._src import modes, ops, saved
from outboard._src.blobs import Blobs
from outboard._src.eager.fetching import refuse_write_to_copy
from outboard._src.eager.tensor import EagerTensor, Executor
from outboard._src.function import Function
from outboard._src.jobs import Job
from outboard._src.models import tensor_files
from outboard._src.models.model import Model
from outboard._src.models.onnx_file import OnnxFile
from outboard._src.models.remote import RemoteModels
from outboard._src.ops.arguments import integer
from outboard._src.tensor import Tensor, apply_many, entered_executors
from outboard._src.tracing.source import user_line
from outboard._src.tracing.trace import current_trace
from outboard._src.transport import outcomes
from outboard._src.transport.remote import RemoteWorkspace
from outboard._src.transport.watchers import watchers
from outboard_protocol import limits, wire
from outboard_protocol.disk import PathLike, as_path
from outboard_protocol.errors import (
    CheckpointNotFoundError,
    InvalidArgumentError,
    TracingError,
    escaped,
    quoted,
)
from outboard_protocol.v1 import jobs_pb2, snapshots_pb2, workspaces_pb2
from outboard_protocol.v1.jobs_pb2_grpc import JobsStub
from outboard_protocol.v1.snapshots_pb2_grpc import SnapshotsStub
from outboard_protocol.v1.workspaces_pb2_grpc import WorkspacesStub


class Checkpoint(NamedTuple):
    name: str
    created: datetime.datetime
    nbytes: int


class Workspace:
    """From `Client.workspace`. It outlives the client, and other clients may use it at once."""

    def __init__(self, remote: RemoteWorkspace) -> None:
        self._remote = remote
        self._executor = Executor(remote)
        self._blobs = Blobs(self._executor)
        self._models = RemoteModels(remote)

    @property
    def name(self) -> str:
        return self._remote.name

    @property
    def device(self) -> str:
        """Where the workspace lives: "cpu", or a GPU such as "cuda:0"."""
        return self._describe().device

    def move(self, device: str) -> None:
        """Have the workspace live on another device. Its jobs and eager tensors go on there."""
        self._require_untraced("move")
        request = workspaces_pb2.MoveRequest(device=_device_name(device))
        self._remote.call(WorkspacesStub, "Move", request, waits=True)

    def __repr__(self) -> str:
        return f"<Workspace {self.name!r}>"

    # Blobs as arrays and files

    def feed(self, name: str, array: Any) -> None:
        """Create or replace a blob."""
        self._require_untraced("feed", "ws[name] = value")
        self._remote.feed(name, wire.as_array(array))

    def fetch(self, name: str, index: Any = None) -> np.ndarray:
        """Return a blob as a new array or, with an index such as `np.s_[:10]`, only that part."""
        self._require_untraced("fetch", "ws[name]")
        refuse_write_to_copy(sys._getframe(1))
        if index is None:
            return self._remote.fetch(name)
        return self.function(lambda: self[name][index])()

    def blobs(self) -> dict[str, wire.TensorSpec]:
        """Return each blob's dtype and shape, by name."""
        specs = self._remote.blobs()
        if trace := current_trace():
            trace.assumptions.fixed_blobs.update(specs)
        return specs

    def __contains__(self, name: str) -> bool:
        return bool(self._remote.blobs([name]))

    def delete(self, name: str) -> None:
        """Delete a blob."""
        self._require_untraced("delete")
        self._remote.delete_blob(name)

    def feed_file(self, path: PathLike, *, prefix: str = "") -> list[str]:
        """Feed all the tensors of a .safetensors, .npz or .npy file, or none. Return their names.

        Each blob is named `prefix` and then the tensor's name, which for .npy is the file's stem.
        """
        self._require_untraced("feed_file")
        path = as_path(path)
        arrays = {prefix + name: wire.as_array(x) for name, x in tensor_files.read(path).items()}
        self._models.feed(arrays, path.name)
        return list(arrays)

    def export_blobs(
        self, path: PathLike, names: Iterable[str] | None = None, *, prefix: str = ""
    ) -> list[str]:
        """Write blobs, as they are at one moment, to a .safetensors, .npz or .npy file.

        The default is all whose names start with `prefix`, which the file leaves out of its names.
        """
        self._require_untraced("export_blobs")
        tensor_files.check_suffix(path := as_path(path))
        if names is None:
            names = [name for name in self.blobs() if name.startswith(prefix)]
            if prefix and not names:
                raise InvalidArgumentError(f"no blob's name starts with {quoted(prefix)}")
        arrays = self._models.fetch([names] if isinstance(names, str) else list(names), path.name)
        renamed = {name.removeprefix(prefix): array for name, array in arrays.items()}
        if len(renamed) < len(arrays):
            raise InvalidArgumentError(f"without {quoted(prefix)}, two blobs have the same name")
        tensor_files.write(path, renamed)
        return list(arrays)

    # Tensors

    def __getitem__(self, name: str) -> Tensor:
        """Return a blob's present value, which stays as it is when the blob is assigned."""
        return self._blobs[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._blobs[name] = value

    def parameter(self, name: str) -> Tensor:
        """Return `ws[name]` as something to train: outside a function, it requires a gradient."""
        return self._blobs.parameter(name)

    def tensor(self, array: Any, dtype: Any = None, *, requires_grad: bool = False) -> EagerTensor:
        """Make an eager tensor with a copy of the array. It is freed when it is dropped."""
        self._require_untraced("tensor", "ob.asarray")
        with self, modes.no_grad():
            tensor = ops.asarray(array.numpy() if isinstance(array, Tensor) else array, dtype)
        assert isinstance(tensor, EagerTensor)
        return tensor.requires_grad_(requires_grad)

    def seed(self, value: int) -> None:
        """Restart the random stream that unseeded operations draw on."""
        with self:
            apply_many("outboard.Seed", 0, value=integer(value, "the seed"))

    def __enter__(self) -> Self:
        """Within the block, eager operations that have no tensor operand run here."""
        entered_executors.set((*entered_executors.get(), self._executor))
        return self

    def __exit__(self, *_: object) -> None:
        entered_executors.set(entered_executors.get()[:-1])

    # Functions and jobs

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
        """Open a function that any client has saved here. It follows later saves of that name."""
        return self.function(saved.Handle(self._blobs, name))

    def functions(self) -> list[str]:
        """Return the names of the saved functions."""
        return saved.names(self._remote)

    def delete_function(self, name: str) -> None:
        saved.delete(self._remote, name)

    def jobs(self) -> list[Job]:
        """Return the jobs that any client has started here and none has deleted, oldest first."""
        listed = self._remote.call(JobsStub, "ListJobs", jobs_pb2.ListJobsRequest())
        return [Job(self._remote, message) for message in listed.jobs]

    def job(self, id: str) -> Job:
        """Return the job with this id, or else the latest one with this name."""
        request = jobs_pb2.GetJobRequest(id=limits.check_name(id, "job"))
        return Job(self._remote, self._remote.call(JobsStub, "GetJob", request))

    # Models

    @outcomes.reporting
    def load_onnx(self, path: PathLike, name: str | None = None, *, replace: bool = False) -> Model:
        """Upload a model. Its weights become blobs under "NAME/"; the default is the file's stem.

        If the same file is loaded under that name already, this opens it, with the weights that it
        has now. Another model of that name is an error, unless `replace` discards it.
        """
        self._require_untraced("load_onnx")
        file = OnnxFile(as_path(path))
        name = limits.check_model_name(file.path.stem if name is None else name)
        if replace or name not in self.models():
            self._models.load(name, file, replace)
        elif not file.is_source_of(self._models.get(name).description):
            raise InvalidArgumentError(
                f"the workspace has a model {quoted(name)} from another file than {file.path}; "
                "give this one another name, or pass replace=True to discard that one's weights"
            )
        return self.model(name)

    def model(self, name: str) -> Model:
        """Open a model that any client has loaded."""
        return Model(self._blobs, name)

    def models(self) -> list[str]:
        """Return the names of the loaded models."""
        return self._models.names()

    def delete_model(self, name: str) -> None:
        """Delete a model with its blobs."""
        self._require_untraced("delete_model")
        self._models.delete(name)

    # Saving and checkpoints

    def save(self) -> None:
        """Return when all changes so far are safe on the server's disk."""
        self._require_untraced("save")
        request = snapshots_pb2.SaveWorkspaceRequest()
        self._remote.call(SnapshotsStub, "SaveWorkspace", request, waits=True)

    def checkpoint(self, name: str, *, replace: bool = False) -> None:
        """Save, and keep the blobs, functions, models and random streams under a name.

        A name that is taken is refused, unless you ask to `replace` that checkpoint.
        """
        self._require_untraced("checkpoint")
        request = snapshots_pb2.CreateCheckpointRequest(
            name=_checkpoint_name(name).name, replace=bool(replace), id=secrets.token_hex(12)
        )
        self._remote.call(SnapshotsStub, "CreateCheckpoint", request, waits=True)

    def checkpoints(self) -> list[Checkpoint]:
        """Return the checkpoints, oldest first. One that cannot be read gets a warning instead."""
        request = snapshots_pb2.ListCheckpointsRequest()
        listed = self._remote.call(SnapshotsStub, "ListCheckpoints", request, waits=True)
        for problem in map(escaped, listed.problems):
            warnings.warn(f"a checkpoint cannot be read: {problem}", RuntimeWarning, stacklevel=2)
        return [
            Checkpoint(c.name, datetime.datetime.fromtimestamp(c.created, datetime.UTC), c.bytes)
            for c in listed.checkpoints
        ]

    def restore(self, name: str) -> None:
        """Replace all blobs, functions, models and random streams with a checkpoint's."""
        self._require_untraced("restore")
        self._remote.call(SnapshotsStub, "RestoreCheckpoint", _checkpoint_name(name), waits=True)
        for watcher in watchers:
            watcher.after_restore(self._remote)

    def delete_checkpoint(self, name: str) -> None:
        self._require_untraced("delete_checkpoint")
        request, gone = _checkpoint_name(name), CheckpointNotFoundError
        self._remote.call(SnapshotsStub, "DeleteCheckpoint", request, waits=True, gone=gone)

    # Sharing

    def share(self, user: str, access: Literal["call", "read", "write"] = "read") -> None:
        """Let another user use the workspace as "owner/name". This replaces their last grant.

        With "call" they can call its models and saved functions by KServe's protocol, and no more.
        """
        if access not in ("call", "read", "write"):
            raise InvalidArgumentError(f"access must be 'call', 'read' or 'write', not {access!r}")
        self._grant(user, access)

    def unshare(self, user: str) -> None:
        """End a user's access, and stop their runs here. Their forks stay theirs."""
        self._grant(user, "none")

    def grants(self) -> dict[str, str]:
        """Return each user's access to the workspace. Only its owner sees others' grants."""
        return {
            user: workspaces_pb2.Access.Name(access).removeprefix("ACCESS_").lower()
            for user, access in sorted(self._describe().grants.items())
        }

    def fork(
        self, name: str, *, device: str | None = None, checkpoint: str | EllipsisType = ...
    ) -> Self:
        """Make a copy of your own, which shares each blob's memory until one side writes it.

        It starts from a `checkpoint`, or by default from the present state. It lives on `device`,
        by default the least busy GPU.
        """
        request = workspaces_pb2.ForkRequest(
            name=limits.check_workspace_name(name),
            device=None if device is None else _device_name(device),
            checkpoint=None if checkpoint is ... else _checkpoint_name(checkpoint).name,
        )
        forked = self._remote.call(WorkspacesStub, "Fork", request, waits=True).name
        return type(self)(RemoteWorkspace(self._remote.connection, forked, self._remote.timeout))

    def _grant(self, user: str, access: str) -> None:
        user, access = limits.check_user_name(user), f"ACCESS_{access.upper()}"
        request = workspaces_pb2.ShareRequest(user=user, access=access)
        self._remote.call(WorkspacesStub, "Share", request, waits=True)

    def _describe(self) -> workspaces_pb2.WorkspaceInfo:
        request = workspaces_pb2.DescribeWorkspaceRequest()
        return self._remote.call(WorkspacesStub, "DescribeWorkspace", request)

    def _require_untraced(self, method: str, instead: str = "it outside") -> None:
        if (trace := current_trace()) and trace.remote.is_same(self._remote):
            raise TracingError(
                f"at {user_line()}: inside a function, ws.{method} would happen only once, while "
                f"tracing; use {instead}"
            )


def _checkpoint_name(name: str) -> snapshots_pb2.CheckpointName:
    if name is None:
        raise InvalidArgumentError(
            "a checkpoint's name cannot be None, which is what job.best.checkpoint gives once that "
            "checkpoint has been deleted or replaced"
        )
    return snapshots_pb2.CheckpointName(name=limits.check_name(name, "checkpoint"))


def _device_name(device: str) -> str:
    if not (device and isinstance(device, str)):
        raise InvalidArgumentError(f"a device is a name such as 'cuda:0', not {device!r}")
    return device
