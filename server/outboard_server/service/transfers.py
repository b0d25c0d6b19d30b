"""Receives tensors that arrive in chunks."""

from collections.abc import AsyncIterator, Sequence
from typing import Any, TypeVar

import numpy as np

from outboard import limits, wire
from outboard.errors import InvalidArgumentError
from outboard.v1 import graph_pb2
from outboard_kernels.cpu.memory import require_host_memory
from outboard_server.quotas.accounts import current_caller
from outboard_server.quotas.budget import Charge

_Message = TypeVar("_Message")


async def header_of(messages: AsyncIterator[_Message]) -> _Message:
    async for message in messages:
        return message
    raise InvalidArgumentError("the upload has no message")


def charged_assembler(
    specs: Sequence[wire.TensorSpec], empty: wire.Allocate = np.empty
) -> tuple[wire.Assembler, Charge]:
    """Refuses what cannot fit before a byte of it has been sent."""
    nbytes = sum([spec.nbytes for spec in specs])
    charge = current_caller.get().account.memory.charge(nbytes, "the upload")
    require_host_memory(nbytes)
    return wire.Assembler(specs, empty), charge


def assembler_for(specs: Sequence[graph_pb2.TensorSpec]) -> wire.Assembler:
    """One that counts against the caller's quota until the call ends."""
    assembler, charge = charged_assembler([wire.decode_spec(spec) for spec in specs])
    current_caller.get().held.enter_context(charge)
    return assembler


async def receive(
    specs: Sequence[graph_pb2.TensorSpec], header: Any, rest: AsyncIterator[Any]
) -> list[np.ndarray]:
    """The tensors of an upload that takes a whole call."""
    assembler = assembler_for(specs)
    assembler.add(header.data)
    async for message in rest:
        assembler.add(message.data)
    return assembler.arrays()


async def receive_graph(header: Any, rest: AsyncIterator[Any]) -> list[np.ndarray]:
    """The bytes of a serialized graph, and then its constants."""
    limits.check_graph_size(header.graph_bytes)
    as_bytes = graph_pb2.TensorSpec(dtype=graph_pb2.DTYPE_UINT8, shape=[header.graph_bytes])
    return await receive([as_bytes, *header.constants], header, rest)
