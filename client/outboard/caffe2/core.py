"""Builds nets: operators, references to blobs, scopes and gradients."""

from collections.abc import Iterable
from typing import NamedTuple

from outboard.caffe2 import _state, caffe2_pb2
from outboard.caffe2._blobs import BlobReference, ScopedBlobReference, ScopedName
from outboard.caffe2._net import Net
from outboard.caffe2._operators import CreateOperator
from outboard.caffe2.scope import DeviceScope, NameScope

__all__ = [
    "BlobReference", "CreateOperator", "DataType", "DeviceOption", "DeviceScope", "GlobalInit",
    "GradientSlice", "IsGPUDeviceType", "IsOperator", "NameScope", "Net", "ScopedBlobReference",
    "ScopedName",
]  # fmt: skip

DataType = caffe2_pb2.TensorProto.DataType


class GradientSlice(NamedTuple):
    """A sparse gradient, which scripts may build. AddGradientOperators makes only dense ones."""

    indices: BlobReference
    values: BlobReference


def DeviceOption(
    device_type: int,
    device_id: int = 0,
    random_seed: int | None = None,
    node_name: str | None = None,
    numa_node_id: int | None = None,
    extra_info: Iterable[str] | None = None,
) -> caffe2_pb2.DeviceOption:
    """Return a DeviceOption message with these fields."""
    return caffe2_pb2.DeviceOption(
        device_type=device_type,
        device_id=device_id,
        random_seed=random_seed,
        node_name=node_name,
        numa_node_id=numa_node_id,
        extra_info=extra_info,
    )


def IsGPUDeviceType(device_type: int) -> bool:
    return device_type in (caffe2_pb2.CUDA, caffe2_pb2.HIP)


def IsOperator(op_type: str) -> bool:
    """Return whether the server has this operator."""
    return op_type in _state.current().operators


def GlobalInit(args: Iterable[str]) -> bool:
    """Do nothing: Caffe2's flags tuned its own process, and mean nothing to a server."""
    return True
