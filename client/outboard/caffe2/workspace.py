"""Feeds and fetches blobs, and runs nets, in the current workspace of a server.

The server is the one at OUTBOARD_ADDRESS, or else a private one, started when first needed. The
workspace "default" is private to this process. Any other name is a workspace of the server's, which
outlives the process and which other clients may use.
"""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from outboard._src.client import Client
from outboard._src.transport.remote import RemoteWorkspace
from outboard.caffe2 import _state, caffe2_pb2, scope
from outboard.caffe2._arguments import Caffe2TensorToNumpyArray, data_type_of, numpy_dtype
from outboard.caffe2._blobs import Blob, blob_name
from outboard.caffe2._devices import device_of
from outboard.caffe2._net import as_net_def
from outboard.caffe2._predictor import Predictor as Predictor
from outboard.caffe2._state import FrozenNet, OpenWorkspace
from outboard.caffe2._translation import translate
from outboard.caffe2.caffe2_pb2 import DeviceOption, NetDef, OperatorDef, TensorProto
from outboard.caffe2.core import GlobalInit as GlobalInit
from outboard.caffe2.utils import TryReadProtoWithClass
from outboard_protocol import wire
from outboard_protocol.errors import Error, InvalidArgumentError, NotFoundError, quoted, suggestion

GpuDeviceType = caffe2_pb2.CUDA
has_hip_support = False

_log = logging.getLogger(__name__)

# The server


@contextlib.contextmanager
def ClientGuard(client: Client) -> Iterator[None]:
    """Use this client for a block, with its address, its timeout and a fresh default workspace."""
    state = _state.GlobalState(client)
    previous = _state.replace(state)
    try:
        yield
    finally:
        _state.replace(previous)
        state.close()


def NumGpuDevices() -> int:
    """Return how many GPUs the server has."""
    return sum(device != "cpu" for device in _state.current().client.devices)


NumCudaDevices = NumGpuDevices


def __getattr__(name: str) -> bool:
    # These are not constants: they need the server.
    if name in ("has_gpu_support", "has_cuda_support"):
        return NumGpuDevices() > 0
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def RegisteredOperators() -> list[str]:
    """Return the names of the Caffe2 operators that the server has."""
    return sorted(_state.current().operators)


# Workspaces


def _workspace() -> OpenWorkspace:
    return _state.current().workspace


def current_remote() -> RemoteWorkspace:
    """Return the current workspace, for running graphs that are not nets."""
    return _workspace().remote


def CurrentWorkspace() -> str:
    """Return the name of the current workspace."""
    return _state.current().current_name


def Workspaces() -> list[str]:
    """Return "default" and the names of the user's workspaces on the server."""
    names = {_state.DEFAULT, *_state.current().client.workspaces()}
    return sorted(name for name in names if not name.startswith(_state.PRIVATE_PREFIX))


def SwitchWorkspace(name: str, create_if_missing: bool | None = None) -> None:
    """Make a workspace the current one. It must exist, unless `create_if_missing`."""
    _state.current().switch(name, bool(create_if_missing))


def ResetWorkspace(root_folder: str | None = None) -> bool:
    """Delete the current workspace's blobs and nets."""
    _workspace().reset()
    return True


@contextlib.contextmanager
def WorkspaceGuard(workspace_name: str) -> Iterator[None]:
    """Switch to a workspace, which is created if need be, and back afterwards."""
    state = _state.current()
    previous = state.current_name
    state.switch(workspace_name, create_if_missing=True)
    try:
        yield
    finally:
        state.current_name = previous


@contextlib.contextmanager
def ScratchWorkspace() -> Iterator[None]:
    """Switch to a fresh private workspace, and delete it afterwards."""
    state = _state.current()
    scratch = OpenWorkspace(state.client)
    state.opened[scratch.name] = scratch
    try:
        with WorkspaceGuard(scratch.name):
            yield
    finally:
        state.opened.pop(scratch.name).close()


# Blobs


def FeedBlob(name: Blob, arr: Any, device_option: DeviceOption | None = None) -> bool:
    """Create or replace a blob. It lives on the workspace's device, and nets copy it as needed."""
    option = scope.CurrentDeviceScope() if device_option is None else device_option
    device_of(option, _state.current().client.devices)
    array = Caffe2TensorToNumpyArray(arr) if isinstance(arr, TensorProto) else wire.as_array(arr)
    current_remote().feed(blob_name(name), array)
    return True


def FetchBlob(name: Blob) -> np.ndarray:
    """Return a copy of a blob as an array."""
    return current_remote().fetch(blob_name(name))


def FetchBlobs(names: Iterable[Blob]) -> list[np.ndarray]:
    """Return a copy of each blob as an array."""
    return [FetchBlob(name) for name in names]


def Blobs() -> list[str]:
    """Return the names of the current workspace's blobs."""
    return list(current_remote().blobs())


def HasBlob(name: Blob) -> bool:
    """Return whether the current workspace has this blob."""
    return bool(current_remote().blobs([blob_name(name)]))


def CreateBlob(name: Blob) -> bool:
    """Make sure that a blob exists. A new one is an empty tensor."""
    return HasBlob(name) or FeedBlob(name, np.empty(0, np.float32))


class _BlobDict(MutableMapping[Blob, np.ndarray]):
    """The current workspace's blobs."""

    def __getitem__(self, name: Blob) -> np.ndarray:
        return FetchBlob(name)

    def __setitem__(self, name: Blob, value: Any) -> None:
        FeedBlob(name, value)

    def __delitem__(self, name: Blob) -> None:
        current_remote().delete_blob(blob_name(name))

    def __contains__(self, name: object) -> bool:
        return isinstance(name, Blob) and HasBlob(name)

    def __iter__(self) -> Iterator[str]:
        return iter(Blobs())

    def __len__(self) -> int:
        return len(Blobs())

    def get(self, name: Blob, default: Any = None) -> Any:
        return FetchBlob(name) if HasBlob(name) else default


blobs = _BlobDict()

# Nets


def RunOperatorOnce(operator: OperatorDef | str | bytes) -> bool:
    """Run one operator: an OperatorDef, or one as bytes or text."""
    return RunOperatorsOnce([operator])


def RunOperatorsOnce(operators: Iterable[OperatorDef | str | bytes]) -> bool:
    """Run the operators as one net."""
    parsed = [
        TryReadProtoWithClass(OperatorDef, op) if isinstance(op, str | bytes) else op
        for op in operators
    ]
    return RunNetOnce(NetDef(op=parsed))


def RunNetOnce(net: Any) -> bool:
    """Run a Net, a NetDef, or one as bytes or text. If it fails, no blob has changed."""
    _workspace().graph_of(FrozenNet(as_net_def(net))).run([])
    return True


def CreateNet(net: Any, overwrite: bool = False, input_blobs: Iterable[Blob] | None = None) -> bool:
    """Keep a net as it is now, for RunNet to run by its name."""
    workspace, proto = _workspace(), as_net_def(net)
    if not proto.name:
        raise InvalidArgumentError("CreateNet needs a net that has a name")
    if proto.name in workspace.nets and not overwrite:
        raise InvalidArgumentError(
            f"there is already a net {quoted(proto.name)}; pass overwrite=True to replace it"
        )
    frozen = FrozenNet(proto)
    workspace.graph_of(frozen).register()
    for blob in input_blobs or ():
        CreateBlob(blob)
    workspace.nets[proto.name] = frozen
    return True


def RunNet(name: Any, num_iter: int = 1, allow_fail: bool = False) -> bool:
    """Run a created net `num_iter` times in one call. With `allow_fail`, failure returns False."""
    workspace = _workspace()
    name = name if isinstance(name, str) else as_net_def(name).name
    if name not in workspace.nets:
        hint = suggestion(name, workspace.nets) or "; call CreateNet first"
        raise NotFoundError(f"there is no net {quoted(name)}{hint}")
    net = workspace.nets[name]
    try:
        if num_iter > 0:
            workspace.graph_of(net).run([], net.options._replace(repeats=num_iter - 1))
    except Error as error:
        if not allow_fail:
            raise
        _log.warning("the net %s failed: %s", quoted(name), error)
        return False
    return True


def Nets() -> list[str]:
    """Return the names of the nets that this process has created in the current workspace."""
    return sorted(_workspace().nets)


def InferShapesAndTypes(
    nets: Sequence[Any],
    blob_dimensions: Mapping[Any, Sequence[int]] | None = None,
    nets_proto: bool = False,
    blob_types: Mapping[Any, int] | None = None,
) -> tuple[dict[str, list[int]], dict[str, int]]:
    """Return each blob's shape and DataType after the nets, without running them.

    Inputs are the workspace's blobs, or as in `blob_dimensions`: FLOAT unless `blob_types` differs.
    """
    protos = [as_net_def(net) for net in nets]
    types = {blob_name(blob): data_type for blob, data_type in (blob_types or {}).items()}
    given = {
        name: wire.TensorSpec(numpy_dtype(types.get(name, TensorProto.FLOAT)), tuple(shape))
        for name, shape in ((blob_name(b), shape) for b, shape in (blob_dimensions or {}).items())
    }
    operators = [op for net in protos for op in net.op]
    scopes = {name for op in operators if op.type == "CreateScope" for name in op.output}
    names = sorted({name for op in operators for name in (*op.input, *op.output) if name} - scopes)
    graph = translate(protos, _state.current().client.devices, list(given), names)
    described = current_remote().describe(graph, list(given.values()))
    specs = given | dict(zip(names, described, strict=True))
    return (
        {name: list(spec.shape) for name, spec in specs.items()},
        {name: data_type_of(spec.dtype) for name, spec in specs.items()},
    )
