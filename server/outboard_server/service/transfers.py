"""Receives tensors that arrive in chunks."""

from collections.abc import AsyncIterator, Sequence
from typing import Any, TypeVar

import numpy as np

from outboard_kernels.cpu.memory import require_host_memory
from outboard_protocol import limits, wire
from outboard_protocol.errors import InvalidArgumentError
from outboard_protocol.v1 import graph_pb2
from outboard_server.execution.quotas.budget import Charge
from outboard_server.execution.scheduling.callers import current_caller
from outboard_server.state.reclaim import MemoryManager
from outboard_server.state.workspace import Workspace

_Message = TypeVar("_Message")


async def header_of(messages: AsyncIterator[_Message]) -> _Message:
    async for message in messages:
        return message
    raise InvalidArgumentError("the upload has no message")


class Uploads:
    """Receives the tensors of one call. They are charged to its caller until the call ends."""

    def __init__(self, memory: MemoryManager, workspace: Workspace | None) -> None:
        self._memory = memory
        self._workspace = workspace
        self._caller = current_caller.get()

    async def assembler(
        self, specs: Sequence[wire.TensorSpec], empty: wire.Allocate = np.empty
    ) -> tuple[wire.Assembler, Charge]:
        """Find memory for tensors, or raise before any of their bytes has been read."""

        async def attempt() -> tuple[wire.Assembler, Charge]:
            return self.assembler_now(specs, empty)

        return await self._memory.reclaiming(attempt, self._workspace)

    def assembler_now(
        self, specs: Sequence[wire.TensorSpec], empty: wire.Allocate
    ) -> tuple[wire.Assembler, Charge]:
        """Like `assembler`, but raise at once if the memory is not free."""
        nbytes = sum([spec.nbytes for spec in specs])
        charge = self._caller.charge(nbytes, "the upload")
        require_host_memory(nbytes)
        return wire.Assembler(specs, empty), charge

    async def tensors(
        self, specs: Sequence[graph_pb2.TensorSpec], header: Any, rest: AsyncIterator[Any]
    ) -> list[np.ndarray]:
        """Receive tensors whose data takes up the rest of the call."""
        assembler, _ = await self.assembler([wire.decode_spec(spec) for spec in specs])
        assembler.add(header.data)
        async for message in rest:
            assembler.add(message.data)
        return assembler.arrays()

    async def graph(self, header: Any, rest: AsyncIterator[Any]) -> list[np.ndarray]:
        """Receive the bytes of a serialized graph, and then its constants."""
        limits.check_graph_size(header.graph_bytes)
        as_bytes = graph_pb2.TensorSpec(dtype=graph_pb2.DTYPE_UINT8, shape=[header.graph_bytes])
        return await self.tensors([as_bytes, *header.constants], header, rest)
