"""Runs that change nothing, and whose progress the event loop can follow."""

import math
import time
from typing import NamedTuple, NoReturn, Self

from outboard_protocol.errors import CancelledError
from outboard_server.compiler.graph.module import Module
from outboard_server.compiler.primitives import RandomStream
from outboard_server.execution.outputs import Outputs
from outboard_server.execution.plan_cache import CompiledSegment
from outboard_server.execution.residency import ManagedTensor
from outboard_server.execution.scheduling.time_slices import TimeSlice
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
    """It draws from random streams of its own, so it needs no order among its user's other runs."""

    def __init__(self, workspace: Workspace, module: Module) -> None:
        super().__init__(workspace, module)
        self._streams = {}
        self._time_slice: TimeSlice | None = None
        self._seconds_before_launch = 0.0

    @property
    def seconds(self) -> float:
        """The time for which it has had the device since its first launch."""
        return self._time_slice.seconds - self._seconds_before_launch if self._time_slice else 0

    def note_launch(self, time_slice: TimeSlice) -> None:
        if self._time_slice is None:
            self._seconds_before_launch = time_slice.seconds
            self._time_slice = time_slice


class PureReading(Reading):
    """It raises `HasEffects` rather than assign a blob or draw."""

    def __init__(self, workspace: Workspace, module: Module) -> None:
        super().__init__(workspace, module)
        self.is_compiled = False  # whether it has the plan of its last segment
        self.only_compiles = False  # Another thread may set this, to stop it once it has that plan.
        self._began_at = math.inf  # when it got the device

    @property
    def seconds_compiling(self) -> float:
        """How long it has had the device and no plan."""
        return 0 if self.is_compiled else time.monotonic() - self._began_at

    def stream(self, stream: RandomStream) -> NoReturn:
        raise HasEffects

    def prepare(self, last: CompiledSegment, paid: int) -> list[ManagedTensor | None]:
        if last.segment.stores:
            raise HasEffects
        self.is_compiled = True
        if self.only_compiles:
            raise CancelledError("its calls no longer wait for the run")
        return []

    def _begin(self) -> None:
        super()._begin()
        self._began_at = time.monotonic()
