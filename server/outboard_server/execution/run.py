"""One run of a module on a device: its segments' memory, their launches, and the commit."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol, cast

import numpy as np

from outboard_kernels.backend import Buffer, GuardFailed
from outboard_kernels.program import Spec
from outboard_protocol.errors import (
    BY_REASON,
    IndexOutOfRangeError,
    OutOfMemoryError,
    StaleGraphError,
)
from outboard_server.compiler.graph.module import Module
from outboard_server.compiler.host_gathers import HostTensors
from outboard_server.compiler.maths.indexing import Overhang
from outboard_server.compiler.primitives import BlobKey, Key, RandomStream
from outboard_server.compiler.segments import Feed, Segment
from outboard_server.execution.conversions.finding import Conversion
from outboard_server.execution.device import Device
from outboard_server.execution.large_tensors import left_on_host
from outboard_server.execution.lengths import Series, Signature
from outboard_server.execution.outputs import Outputs
from outboard_server.execution.plan_cache import CompiledSegment, Findings
from outboard_server.execution.planning import Planning
from outboard_server.execution.profiling.recorder import current_recorder
from outboard_server.execution.quotas.budget import Charge, Kind, Shortage
from outboard_server.execution.residency import ManagedTensor, Tensor
from outboard_server.execution.scheduling.callers import current_caller, forget_frames
from outboard_server.execution.scheduling.time_slices import TimeSlice

_ERRORS = BY_REASON | {Overhang.reason: Overhang}  # what a guard may raise
# A step may carry hundreds of tensors. Feeds that are shared are quick to make and to compare.
_feed_on_device = functools.lru_cache(4096)(functools.partial(Feed, on_host=False))

# The new tensors of blobs, random streams, carried inputs and held outputs, in the order of their
# stores. One that has taken its new value in place is absent.
Assignments = Mapping[Key, ManagedTensor]


class State(Protocol):
    """The blobs and random streams that a run works on. A transaction provides them."""

    @property
    def identity(self) -> Hashable:
        """It tells this workspace from all others, and does not keep it alive."""

    @property
    def blobs(self) -> Mapping[Any, ManagedTensor]:
        """Its own blobs by name, and those of other workspaces by their `ForeignBlob`."""

    def stream(self, stream: RandomStream) -> ManagedTensor: ...

    def prepare(self, last: CompiledSegment, paid: int) -> list[ManagedTensor | None]:
        """Return the tensor that each store will replace, or raise if the stores are not allowed.

        The run has already `paid` for that many bytes of their memory.
        """

    def note_launch(self, time_slice: TimeSlice) -> None:
        """This is called as each segment begins to compute."""
        return

    def commit(self, write: Callable[[], Assignments], outputs: Outputs) -> None:
        """Raise if the run may no longer commit. Otherwise call `write`, while nobody looks."""


class Run:
    """A run at the expense of the current caller, who owns its outputs."""

    def __init__(self, device: Device, time_slice: TimeSlice, state: State, module: Module) -> None:
        self._device = device
        self._time_slice = time_slice
        self._state = state
        self._module = module
        self._caller = current_caller.get()
        self._series = Series(module.handle, self._caller.account.user, state.identity)
        # Registers hold the inputs, and whatever one segment leaves for a later one. Those with
        # negative numbers hold the copies.
        self._registers: dict[Key, Tensor] = {}
        self._register_charges: dict[Key, Charge] = {}
        self._copies: dict[Conversion, ManagedTensor] = {}  # of converted weights
        self._has_begun = False
        self._is_forced = False  # whether to leave on the host all that can be left there
        self._outputs = self._caller.hold(Outputs([], []))

    def execute(self, inputs: Sequence[Tensor]) -> Outputs:
        """Run the module. If a GPU has no room for it, try again with less of its data there."""
        try:
            return self._with_windows(inputs)
        except OutOfMemoryError as error:
            least = self._on_host(inputs, is_forced=True)
            if isinstance(error, Shortage) or not least.keys or least == self._on_host(inputs):
                raise
            forget_frames(error)
        return self._again(self._module, is_forced=True)._with_windows(inputs)

    def _again(self, module: Module, is_forced: bool = False) -> "Run":
        """Return a new attempt at this run."""
        run = Run(self._device, self._time_slice, self._state, module)
        run._is_forced = is_forced or self._is_forced
        return run

    def _on_host(self, inputs: Sequence[Tensor], is_forced: bool = False) -> HostTensors:
        if not self._device.backend.has_own_memory:
            return HostTensors()
        blobs, names = self._state.blobs, self._module.all_blobs_read
        tensors = itertools.chain(enumerate(inputs), zip(names, map(blobs.get, names), strict=True))
        return left_on_host(self._device.memory, tensors, is_forced or self._is_forced)

    def _with_windows(self, inputs: Sequence[Tensor]) -> Outputs:
        """Run as if no window reached beyond its axis. If one does, start again and clamp it."""
        try:
            return self._with_copies(inputs)
        except Overhang as error:
            cause = str(error)
        try:
            return self._again(self._module.clamping())._with_copies(inputs)
        except StaleGraphError:  # A new trace would learn the same length.
            raise IndexOutOfRangeError(f"{cause}, and the function has read its shape") from None

    def _with_copies(self, inputs: Sequence[Tensor]) -> Outputs:
        """Run with the copies of converted weights that are due, or else without any."""
        copies, blobs, account = self._device.copies, self._state.blobs, self._caller.account
        signature = self._signature(inputs)
        key = self._series, signature.open_blob_axes
        self._copies = copies.for_run(key, blobs, account, self._convert)
        try:
            outputs = self._execute(inputs, signature._replace(copies=tuple(self._copies)))
            copies.count_run(key, blobs, len(self._copies))
            return outputs
        except (OutOfMemoryError, MemoryError) as error:
            # Whoever relieves a shortage drops copies first, and then tries again.
            if not self._copies or isinstance(error, Shortage):
                raise
            forget_frames(error)
        finally:
            self._copies = {}
        outputs = self._again(self._module)._execute(inputs, signature)
        copies.give_up(key, blobs)  # Only now is it known that they were in the way.
        return outputs

    def _signature(self, inputs: Sequence[Tensor]) -> Signature:
        """Return the run's signature, as it is without copies."""
        feeds = tuple([
            Feed(Spec(x.dtype, x.shape)) if isinstance(x, np.ndarray) else _feed_on_device(x.spec)
            for x in inputs
        ])  # fmt: skip
        blobs = map(self._state.blobs.get, self._module.all_blobs_read)
        specs = tuple([blob.spec if blob else None for blob in blobs])
        axes = self._device.plans.patterns.open_blob_axes(self._series, specs, self._caller.account)
        return Signature(self._module.handle, (), feeds, specs, axes, self._on_host(inputs))

    def _execute(self, inputs: Sequence[Tensor], signature: Signature) -> Outputs:
        copies = dict(zip(self._copies, itertools.count(-len(self._copies))))
        given: dict[Key, Tensor] = dict(enumerate([*self._copies.values(), *inputs], -len(copies)))
        blobs, key = self._state.blobs, (self._series, signature.open_blob_axes)
        planning = Planning(
            self._device, self._time_slice, self._module, blobs, self._series, signature, copies
        )

        def advance(compiled: CompiledSegment) -> list[np.ndarray]:
            if found := compiled.findings.conversions:
                self._device.copies.want(key, found, blobs, self._caller.account)
            fetches = self._advance(compiled)
            if not compiled.is_last:
                planning.note(compiled, fetches)
            return fetches

        try:
            self._registers = given.copy()
            while compiled := planning.cached():
                advance(compiled)
                if compiled.is_last:
                    return self._outputs
            # The cache has no more. Only a last segment changes anything, so we can start again.
            self._clear_registers()
            self._registers = given.copy()
            planning.lower(advance)
            return self._outputs
        except BaseException:
            self._caller.release(self._outputs)
            raise
        finally:
            self._clear_registers()

    def _convert(self, conversion: Conversion) -> ManagedTensor:
        """Compute a copy, before the run itself has begun."""
        account, time_slice = self._caller.account, self._time_slice
        time_slice.expect_delay()
        try:
            plans = self._device.plans
            self._advance(plans.compile(conversion.segment, Findings(), None, account, time_slice))
            return cast(ManagedTensor, self._registers[0])
        finally:
            self._clear_registers()
            self._has_begun = False

    def _advance(self, compiled: CompiledSegment) -> list[np.ndarray]:
        """Run one segment, and return the values that lowering asked for."""
        self._time_slice.expect_delay(compiled.seconds if compiled.is_last else math.inf)
        for register in compiled.segment.released:
            del self._registers[register]
            if charge := self._register_charges.pop(register, None):
                charge.release()
        charge = self._charge_for(compiled)
        try:
            try:
                return self._launch(compiled, charge)
            except MemoryError as error:  # Another program may have taken the device's memory.
                forget_frames(error)
            self._time_slice.expect_delay()
            self._device.free_all()
            return self._launch(compiled, charge)
        except GuardFailed as failure:
            guard = failure.instruction
            cause = str(failure.element).join(guard.param("message"))
            raise _ERRORS[guard.param("reason")](f"{guard.origin}: {cause}") from None
        finally:
            charge.release()

    def _charge_for(self, compiled: CompiledSegment) -> Charge:
        """Charge the caller for a segment's memory.

        A run that is under way waits here for other runs to end. One that has not begun raises
        the shortage instead, so that it waits without holding up its workspace.
        """
        caller = self._caller
        is_on_gpu = self._device.running(compiled.segment).backend.has_own_memory
        # A result that is only a view has no part in the peak, but is whole once it is sent.
        nbytes = max(compiled.executable.peak_bytes, compiled.fetch_bytes, 1)
        while True:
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
            self._time_slice.wait_for_memory()

    def _launch(self, compiled: CompiledSegment, charge: Charge) -> list[np.ndarray]:
        """Bring a segment's arguments to the device and run it. The last segment commits."""
        memory = self._device.running(compiled.segment).memory
        state, time_slice = self._state, self._time_slice
        self._has_begun = True
        blobs, registers = state.blobs, self._registers
        arguments = [
            state.stream(key)
            if isinstance(key, RandomStream)
            else (blobs[key] if isinstance(key, BlobKey) else registers[key])
            for key in compiled.segment.arguments
        ]
        if compiled.constants:
            arguments.append(compiled.constants)
        nothing: list[Any] = [None] * len(compiled.store_specs)
        old = state.prepare(compiled, charge.nbytes) if compiled.is_last else nothing
        scratch, pauses = compiled.executable.peak_bytes, compiled.executable.pauses
        for number in compiled.in_place:  # An update starts with a copy if the old value must stay.
            if (tensor := old[number]) is None or tensor.is_shared or pauses:
                scratch += compiled.store_specs[number].nbytes
                if tensor is None:  # Otherwise those who share the old value will pay for it.
                    charge.resize(max(charge.nbytes, scratch), "the run")
        while not (reservation := memory.reserve(arguments, scratch, time_slice.expect_delay)):
            time_slice.wait_for_memory()
        try:
            buffers = reservation.buffers
            if memory.backend.has_own_memory and any(old) and not pauses:
                # On a GPU the launch writes over the blobs, so it is itself a part of the commit.
                def launch() -> Assignments:
                    stores, fetches = self._timed(compiled, buffers, memory.writable(old), _go_on)
                    return self._finish(compiled, memory.adopt(stores, old), fetches)

                time_slice.yield_point()
                state.commit(launch, self._outputs)
                return []
            with memory.drafting(old, () if pauses else compiled.in_place) as drafts:
                stores, fetches = self._timed(compiled, buffers, drafts, time_slice.yield_point)
                if compiled.is_last:
                    state.commit(
                        lambda: self._finish(compiled, memory.adopt(stores, old), fetches),
                        self._outputs,
                    )
                    return []
            self._keep_in_registers(compiled.segment, memory.adopt(stores, old))
            return fetches
        finally:
            reservation.release()

    def _timed(
        self,
        compiled: CompiledSegment,
        buffers: list[Any],
        replaced: Sequence[Buffer | None],
        yield_point: Callable[[], None],
    ) -> tuple[list[Buffer], list[np.ndarray]]:
        """Run the executable, and note how long it took."""
        run, program = compiled.executable.run, compiled.segment.program
        if recorder := current_recorder.get():
            if recorder.by_operator:  # An inline attempt that gave up would count kernels twice.
                self._time_slice.expect_delay()
            if compiled.segment.is_host_gather:
                recorder.note_host_gather(compiled.store_specs)
            run = functools.partial(recorder.run, self._device.name, program, compiled.executable)
        self._state.note_launch(self._time_slice)
        started_at = time.monotonic()
        compiled.seconds = math.inf  # A run that does not reach its end counts as a long one.
        results = run(buffers, replaced, yield_point)
        compiled.seconds = time.monotonic() - started_at
        return results

    def _finish(
        self, last: CompiledSegment, fresh: Mapping[int, ManagedTensor], fetches: list[np.ndarray]
    ) -> Assignments:
        """Sort the last segment's results into outputs and assignments.

        The outputs are charged even past the quota, since the run has had room for them.
        """
        module, outputs, caller = self._module, self._outputs, self._caller
        outputs.held = last.store_specs[len(last.store_specs) - module.held :]
        outputs.tensors += fetches[: len(module.graph.outputs) - module.carried - module.held]
        if nbytes := outputs.nbytes:
            charge = caller.account.memory.charge(nbytes, "", Kind.IN_TRANSIT, caller.holder)
            outputs.charges.append(charge)
        return {last.segment.stores[position]: tensor for position, tensor in fresh.items()}

    def _keep_in_registers(self, segment: Segment, fresh: Mapping[int, ManagedTensor]) -> None:
        memory, holder = self._caller.account.memory, self._caller.holder
        for position, tensor in fresh.items():
            key = segment.stores[position]
            self._registers[key] = tensor
            self._register_charges[key] = memory.charge(tensor.nbytes, "", Kind.IN_TRANSIT, holder)

    def _clear_registers(self) -> None:
        self._registers = {}
        while self._register_charges:
            self._register_charges.popitem()[1].release()


def _go_on() -> None:
    """The yield point of a launch that may neither stop nor wait."""
