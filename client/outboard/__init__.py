"""Outboard's client. docs/sdk.md is its reference."""

# isort: off
from outboard import ops  # before `tensor`, whose methods call it
from outboard.client import Client, OperatorInfo, connect, embedded
from outboard.errors import (
    AuthenticationError,
    BlobNotFoundError,
    CancelledError,
    DataDependentError,
    DeadlineError,
    DeviceError,
    DtypeError,
    Error,
    GraphError,
    GraphNotFoundError,
    IndexOutOfRangeError,
    InternalError,
    InvalidArgumentError,
    LimitError,
    NotFoundError,
    OutOfMemoryError,
    ProtocolError,
    ShapeError,
    StaleGraphError,
    TracingError,
    UnavailableError,
    WorkspaceNotFoundError,
)
from outboard.function import Function
from outboard.ops import *  # noqa: F403
from outboard.pipeline import Steps
from outboard.tensor import Tensor
from outboard.wire import TensorSpec, bfloat16
from outboard.workspace import Workspace

__all__ = [
    "Client", "Function", "OperatorInfo", "Steps", "Tensor", "TensorSpec", "Workspace",
    "bfloat16", "connect", "embedded",
    "AuthenticationError", "BlobNotFoundError", "CancelledError", "DataDependentError",
    "DeadlineError", "DeviceError", "DtypeError", "Error", "GraphError", "GraphNotFoundError",
    "IndexOutOfRangeError", "InternalError", "InvalidArgumentError", "LimitError", "NotFoundError",
    "OutOfMemoryError", "ProtocolError", "ShapeError", "StaleGraphError", "TracingError",
    "UnavailableError", "WorkspaceNotFoundError",
]  # fmt: skip
__all__ += ops.__all__
