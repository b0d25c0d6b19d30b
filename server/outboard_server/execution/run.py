"""One run of a function, without lowering if an earlier run showed the way.

A route is a function's signature followed by the values that lowering has read so far. Lowering
is deterministic, so the route decides the next segment.
"""

import functools
import math
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from outboard_kernels.backend import Buffer, GuardFailed
from outboard_kernels.program import Spec
from outboard_protocol.errors import BY_REASON
from outboard_server.compiler.graph.model import Module
from outboard_server.compiler.primitives import Key, RandomStream
from outboard_server.compiler.scope import Scope
from outboard_server.compiler.segments import Feed, Segment, Segmenter
from outboard_server.execution.device import CompiledSegment, Device
from outboard_server.execution.outputs import Outputs, Tensor
from outboard_server.execution.profiling.recorder import HOST, LOWERING, current_recorder, phase
from outboard_server.execution.quotas.budget import Charge, Kind, Shortage
from outboard_server.execution.residency import ManagedTensor, Reservation
from outboard_server.execution.scheduling.callers import current_caller
from outboard_server.execution.scheduling.interrupt import forget_frames
from outboard_server.execution.scheduling.time_slices import TimeSlice

# Past these, as in a long loop, a run goes on by lowering, though still with cached executables.
_MAX_KEY_SEGMENTS = 64
_MAX_KEY_VALUE_BYTES = 4096
_BRIEF_SECONDS = 0.003  # past which a segment is no work for a `InlineSlice`
_LOWERING = "lowering the graph"

PlanKey = tuple[Hashable, ...]


class State(Protocol):
    """The blobs and streams that a run works on."""

    @property
    def blobs(self) -> Mapping[str, ManagedTensor]: ...

    def stream(self, stream: RandomStream) -> ManagedTensor: ...

    def to_be_replaced(
        self, last: Segment, specs: list[Spec], paid: int
    ) -> list[ManagedTensor | None]:
        """What each store, of these specs, will replace. Raises if they may not be made.

        The run has `paid` for that much of their memory.
        """

    def committing(self) -> AbstractContextManager[object]:
        """Raises if the run may no longer commit. Nobody looks at the state during the block."""

    def commit(self, changes: Mapping[Key, ManagedTensor], outputs: Outputs) -> None:
        """Take the new values, except those that the old tensors have taken in place."""


class _Signature:
    """All that lowering sees before it reads a value. Hashed once, as it may have many blobs."""

    __slots__ = ("_hash", "_parts")

    def __init__(self, *parts: Hashable) -> None:
        self._parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Signature) and self._parts == other._parts


class Run:
    """It is at the current caller's expense, who owns its outputs."""

    def __init__(
        self,
        device: Device,
        time_slice: TimeSlice,
        state: State,
        module: Module,
        inputs: Sequence[Tensor],
        hold: bool,
    ) -> None:
        """With `hold`, the outputs stay on the device."""
        self._device = device
        self._time_slice = time_slice
        self._caller = current_caller.get()
        self._state = state
        self._module = module
        self._inputs = inputs
        self._hold = hold
        self._registers: dict[Key, Tensor] = {}
        self._register_charges: dict[Key, Charge] = {}
        self._plan_key: PlanKey | None = None
        self._has_begun = False
        self._outputs = self._caller.hold(Outputs([], []))

    def execute(self) -> Outputs:
        try:
            self._execute()
        except BaseException:
            self._caller.release(self._outputs)
            raise
        finally:
            self._clear_registers()
        return self._outputs

    def _execute(self) -> None:
        feeds = [
            Feed(x.spec, on_host=False)
            if isinstance(x, ManagedTensor)
            else Feed(Spec(x.dtype, x.shape))
            for x in self._inputs
        ]
        blobs = map(self._state.blobs.get, self._module.blobs_read)
        specs = tuple([blob and blob.spec for blob in blobs])
        signature = _Signature(self._module.handle, self._hold, tuple(feeds), specs)

        self._start(signature)
        while self._plan_key and (compiled := self._device.recall(self._plan_key)):
            self._advance(compiled)
            if compiled.segment.is_last:
                return

        # Off the known routes. Only a last segment changes anything, so simply start again.
        self._time_slice.expect_delay()
        self._clear_registers()
        self._start(signature)
        with (
            self._caller.metering(_LOWERING, self._time_slice.yield_point) as meter,
            phase(LOWERING),
        ):
            segmenter = Segmenter(self._module, self._compile_and_advance, meter)
            scope = Scope(self._module, self._state.blobs, segmenter)
            segmenter.finish(scope.lower(feeds), self._hold)

    def _start(self, signature: Hashable) -> None:
        self._registers = dict(enumerate(self._inputs))
        self._plan_key = (signature,)

    def _clear_registers(self) -> None:
        self._registers = {}
        while self._register_charges:
            self._register_charges.popitem()[1].release()

    def _compile_and_advance(self, segment: Segment) -> list[np.ndarray]:
        compiled = self._device.compile(
            segment, self._plan_key, self._caller.account, self._time_slice
        )
        with phase(HOST):
            return self._advance(compiled)

    def _advance(self, compiled: CompiledSegment) -> list[np.ndarray]:
        """Run one segment, and give the values that lowering asked for."""
        segment = compiled.segment
        if compiled.seconds > _BRIEF_SECONDS or not segment.is_last:
            self._time_slice.expect_delay()
        for register in segment.released:
            del self._registers[register]
            if charge := self._register_charges.pop(register, None):
                charge.release()
        with self._time_slice.wait_for(lambda: self._charge_for(compiled)) as charge:
            self._has_begun = True
            fetches = self._launch_or_explain(compiled, charge)
        if not segment.is_last:
            self._plan_key = _extended(self._plan_key, fetches)
        return fetches

    def _charge_for(self, compiled: CompiledSegment) -> Charge | None:
        """None while a run that is under way should wait for others to end.

        One that has not begun raises instead, and so waits without holding up its workspace.
        """
        caller, is_on_gpu = self._caller, self._device.backend.has_own_memory
        # A result that is only a view has no part in the peak, but is whole once it is sent.
        nbytes = max(compiled.executable.peak_bytes, compiled.fetch_bytes, 1)
        try:
            if is_on_gpu:
                caller.account.host.require(compiled.fetch_bytes, "the run")
            return caller.account.memory.charge(
                nbytes, "the run", Kind.RUNNING, caller.holder, alone=is_on_gpu
            )
        except Shortage as shortage:
            others = shortage.held(Kind.RUNNING, but_by=caller.holder)
            if not self._has_begun or shortage.excess > others:
                raise
        return None

    def _launch_or_explain(self, compiled: CompiledSegment, charge: Charge) -> list[np.ndarray]:
        try:
            try:
                return self._launch(compiled, charge)
            except MemoryError as error:
                forget_frames(error)
            self._time_slice.expect_delay()
            self._device.free_all()
            return self._launch(compiled, charge)
        except GuardFailed as failure:
            guard = failure.instruction
            cause = str(failure.element).join(guard.param("message"))
            raise BY_REASON[guard.param("reason")](f"{guard.origin}: {cause}") from None

    def _launch(self, compiled: CompiledSegment, charge: Charge) -> list[np.ndarray]:
        segment, memory, state = compiled.segment, self._device.memory, self._state
        blobs = state.blobs
        arguments = [blobs[k] if type(k) is str else self._unnamed(k) for k in segment.arguments]
        if compiled.constants:
            arguments.append(compiled.constants)
        stored = [argument for argument in arguments if type(argument) is ManagedTensor]
        nothing: list[Any] = [None] * len(segment.stores)
        old = nothing
        if segment.is_last:
            old = state.to_be_replaced(segment, compiled.store_specs, charge.nbytes)

        def reserve() -> Reservation | None:
            return memory.reserve(
                stored, compiled.executable.peak_bytes, self._time_slice.expect_delay
            )

        with self._time_slice.wait_for(reserve) as reservation:
            buffers = reservation.buffers(arguments)
            if self._device.backend.has_own_memory and any(old):
                # The launch writes over the blobs, so it is itself a part of the commit.
                self._time_slice.yield_point()
                with state.committing():
                    stores, fetches = self._timed(compiled, buffers, memory.writable(old), _go_on)
                    self._commit(segment, memory.adopt(stores, old), fetches)
                return []
            stores, fetches = self._timed(compiled, buffers, nothing, self._time_slice.yield_point)
            if not segment.is_last:
                self._keep_in_registers(segment, memory.adopt(stores, old))
                return fetches
            with state.committing():
                self._commit(segment, memory.adopt(stores, old), fetches)
            return []

    def _timed(
        self,
        compiled: CompiledSegment,
        buffers: list[Any],
        replaced: Sequence[Buffer | None],
        yield_point: Callable[[], None],
    ) -> tuple[list[Buffer], list[np.ndarray]]:
        run, program = compiled.executable.run, compiled.segment.program
        if recorder := current_recorder.get():
            if recorder.by_operator:  # given up half way, it would count kernels twice
                self._time_slice.expect_delay()
            run = functools.partial(recorder.run, self._device.name, program, compiled.executable)
        started_at = time.monotonic()
        compiled.seconds = math.inf  # unless it gets to its end
        results = run(buffers, replaced, yield_point)
        compiled.seconds = time.monotonic() - started_at
        return results

    def _keep_in_registers(self, segment: Segment, fresh: Mapping[int, ManagedTensor]) -> None:
        memory, holder = self._caller.account.memory, self._caller.holder
        for position, tensor in fresh.items():
            register = segment.stores[position]
            self._registers[register] = tensor
            self._register_charges[register] = memory.charge(
                tensor.nbytes, "", Kind.IN_TRANSIT, holder
            )

    def _commit(
        self, last: Segment, fresh: Mapping[int, ManagedTensor], fetches: list[np.ndarray]
    ) -> None:
        """The outputs are charged past the quota if need be: the run has had room for them."""
        outputs, memory = self._outputs, self._caller.account.memory
        changes: dict[Key, ManagedTensor] = {}
        for position, tensor in fresh.items():
            if isinstance(key := last.stores[position], int):
                outputs.tensors.append(tensor)
                outputs.charges.append(memory.charge(tensor.nbytes))
            else:
                changes[key] = tensor
        if not self._hold:
            outputs.tensors += fetches[: len(self._module.graph.outputs)]
            if nbytes := sum([tensor.nbytes for tensor in outputs.tensors]):
                charge = memory.charge(nbytes, "", Kind.IN_TRANSIT, self._caller.holder)
                outputs.charges.append(charge)
        self._state.commit(changes, outputs)

    def _unnamed(self, key: Key) -> Tensor:
        return self._state.stream(key) if isinstance(key, RandomStream) else self._registers[key]


def _go_on() -> None:
    """The yield point of a launch that may neither stop nor wait."""


def describe(
    blobs: Mapping[str, ManagedTensor], module: Module, feeds: Sequence[Spec], time_slice: TimeSlice
) -> list[Spec]:
    """The specs of a function's outputs, if lowering alone can tell them."""
    with current_caller.get().metering(_LOWERING, time_slice.yield_point) as meter:
        scope = Scope(module, blobs, Segmenter(module, None, meter))
        return [output.spec for output in scope.lower(list(map(Feed, feeds))).outputs]


def _extended(plan_key: PlanKey | None, fetches: list[np.ndarray]) -> PlanKey | None:
    if plan_key is None or len(plan_key) >= _MAX_KEY_SEGMENTS:
        return None
    if sum(fetch.nbytes for fetch in fetches) > _MAX_KEY_VALUE_BYTES:
        return None
    return (*plan_key, b"".join(fetch.tobytes() for fetch in fetches))
