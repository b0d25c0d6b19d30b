"""A run that has no effect at all, and whose progress the event loop can follow."""

import math
import time
from typing import NamedTuple, NoReturn, Self

from outboard_protocol.errors import CancelledError
from outboard_server.compiler.graph.module import Module
from outboard_server.compiler.primitives import RandomStream
from outboard_server.execution.outputs import Outputs
from outboard_server.execution.plan_cache import CompiledSegment
from outboard_server.execution.residency import ManagedTensor
from outboard_server.state.transaction import ReadOnlyTransaction
from outboard_server.state.workspace import Workspace


class Answer(NamedTuple):
    outputs: Outputs  # Its tensors are arrays, which the caller holds until its scope ends.
    revision_id: str  # of the state that the run read; it ends with the revision's number
    serials: list[int]  # of the values that the run read, in the order of the module's blobs

    @classmethod
    def of(cls, transaction: ReadOnlyTransaction, outputs: Outputs) -> Self:
        return cls(outputs, transaction.revision_id, transaction.serials)


class HasEffects(Exception):
    """The run would have assigned a blob or drawn random numbers."""


class Reading(ReadOnlyTransaction):
    def __init__(self, workspace: Workspace, module: Module) -> None:
        super().__init__(workspace, module)
        self.began_at = math.inf  # when it got the device
        self.compiled_at = math.inf  # when it had the plan of its last segment
        self.only_compiles = False  # Another thread may set this, to stop it once it has that plan.

    @property
    def is_compiled(self) -> bool:
        return self.compiled_at < math.inf

    @property
    def seconds_compiling(self) -> float:
        """How long it has had the device and no plan."""
        return 0 if self.is_compiled else time.monotonic() - self.began_at

    @property
    def seconds(self) -> float:
        """How long ago it began to compute, which is negative until it has."""
        return time.monotonic() - self.compiled_at

    def stream(self, stream: RandomStream) -> NoReturn:
        raise HasEffects

    def prepare(self, last: CompiledSegment, paid: int) -> list[ManagedTensor | None]:
        if last.segment.stores:
            raise HasEffects
        self.compiled_at = time.monotonic()
        if self.only_compiles:
            raise CancelledError("its calls no longer wait for the run")
        return []

    def _begin(self) -> None:
        super()._begin()
        self.began_at = time.monotonic()
