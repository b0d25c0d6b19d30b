"""One run of a function, without lowering if an earlier run showed the way.

A route is a function's signature followed by the values that lowering has read so far. Lowering
is deterministic, so the route decides the next stretch.
"""

import functools
import math
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from outboard.errors import BY_REASON
from outboard_kernels.backend import Buffer, GuardFailed
from outboard_kernels.program import Spec
from outboard_server.compiler.scope import Scope
from outboard_server.compiler.stretches import Cutter, Feed, Stretch
from outboard_server.execution.device import Compiled, Device
from outboard_server.execution.outputs import Outputs, Tensor
from outboard_server.execution.residency import Reservation, Stored
from outboard_server.graph.model import Function
from outboard_server.primitives import Key, Stream
from outboard_server.profiling.recorder import HOST, LOWERING, current_recorder, phase
from outboard_server.quotas.budget import Charge, Kind, Shortage
from outboard_server.scheduling.callers import current_caller
from outboard_server.scheduling.interrupt import forget_frames
from outboard_server.scheduling.turns import Turn

# Past these, as in a long loop, a run goes on by lowering, though still with cached executables.
_MAX_ROUTE_STRETCHES = 64
_MAX_ROUTE_VALUE_BYTES = 4096
_BRIEF_SECONDS = 0.003  # past which a stretch is no work for a `BriefTurn`
_LOWERING = "lowering the graph"

Route = tuple[Hashable, ...]


class State(Protocol):
    """The blobs and streams that a run works on."""

    @property
    def blobs(self) -> Mapping[str, Stored]: ...

    def stream(self, stream: Stream) -> Stored: ...

    def to_be_replaced(self, last: Stretch, specs: list[Spec], paid: int) -> list[Stored | None]:
        """What each store, of these specs, will replace. Raises if they may not be made.

        The run has `paid` for that much of their memory.
        """

    def committing(self) -> AbstractContextManager[object]:
        """Raises if the run may no longer commit. Nobody looks at the state during the block."""

    def commit(self, changes: Mapping[Key, Stored], outputs: Outputs) -> None:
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
        turn: Turn,
        state: State,
        function: Function,
        inputs: Sequence[Tensor],
        hold: bool,
    ) -> None:
        """With `hold`, the outputs stay on the device."""
        self._device = device
        self._turn = turn
        self._caller = current_caller.get()
        self._state = state
        self._function = function
        self._inputs = inputs
        self._hold = hold
        self._registers: dict[Key, Tensor] = {}
        self._register_charges: dict[Key, Charge] = {}
        self._route: Route | None = None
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
            Feed(x.spec, on_host=False) if isinstance(x, Stored) else Feed(Spec(x.dtype, x.shape))
            for x in self._inputs
        ]
        blobs = map(self._state.blobs.get, self._function.blobs_read)
        specs = tuple([blob and blob.spec for blob in blobs])
        signature = _Signature(self._function.handle, self._hold, tuple(feeds), specs)

        self._start(signature)
        while self._route and (compiled := self._device.recall(self._route)):
            self._advance(compiled)
            if compiled.stretch.is_last:
                return

        # Off the known routes. Only a last stretch changes anything, so simply start again.
        self._turn.expect_delay()
        self._clear_registers()
        self._start(signature)
        with self._caller.metering(_LOWERING, self._turn.checkpoint) as meter, phase(LOWERING):
            cutter = Cutter(self._function, self._compile_and_advance, meter)
            scope = Scope(self._function, self._state.blobs, cutter)
            cutter.finish(scope.lower(feeds), self._hold)

    def _start(self, signature: Hashable) -> None:
        self._registers = dict(enumerate(self._inputs))
        self._route = (signature,)

    def _clear_registers(self) -> None:
        self._registers = {}
        while self._register_charges:
            self._register_charges.popitem()[1].release()

    def _compile_and_advance(self, stretch: Stretch) -> list[np.ndarray]:
        compiled = self._device.compile(stretch, self._route, self._caller.account, self._turn)
        with phase(HOST):
            return self._advance(compiled)

    def _advance(self, compiled: Compiled) -> list[np.ndarray]:
        """Run one stretch, and give the values that lowering asked for."""
        stretch = compiled.stretch
        if compiled.seconds > _BRIEF_SECONDS or not stretch.is_last:
            self._turn.expect_delay()
        for register in stretch.released:
            del self._registers[register]
            if charge := self._register_charges.pop(register, None):
                charge.release()
        with self._turn.wait_for(lambda: self._charge_for(compiled)) as charge:
            self._has_begun = True
            fetches = self._launch_or_explain(compiled, charge)
        if not stretch.is_last:
            self._route = _extended(self._route, fetches)
        return fetches

    def _charge_for(self, compiled: Compiled) -> Charge | None:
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

    def _launch_or_explain(self, compiled: Compiled, charge: Charge) -> list[np.ndarray]:
        try:
            try:
                return self._launch(compiled, charge)
            except MemoryError as error:
                forget_frames(error)
            self._turn.expect_delay()
            self._device.free_all()
            return self._launch(compiled, charge)
        except GuardFailed as failure:
            guard = failure.instruction
            cause = str(failure.element).join(guard.param("message"))
            raise BY_REASON[guard.param("reason")](f"{guard.origin}: {cause}") from None

    def _launch(self, compiled: Compiled, charge: Charge) -> list[np.ndarray]:
        stretch, memory, state = compiled.stretch, self._device.memory, self._state
        blobs = state.blobs
        arguments = [blobs[k] if type(k) is str else self._unnamed(k) for k in stretch.arguments]
        if compiled.constants:
            arguments.append(compiled.constants)
        stored = [argument for argument in arguments if type(argument) is Stored]
        nothing: list[Any] = [None] * len(stretch.stores)
        old = nothing
        if stretch.is_last:
            old = state.to_be_replaced(stretch, compiled.store_specs, charge.nbytes)

        def reserve() -> Reservation | None:
            return memory.reserve(stored, compiled.executable.peak_bytes, self._turn.expect_delay)

        with self._turn.wait_for(reserve) as reservation:
            buffers = reservation.buffers(arguments)
            if self._device.backend.has_own_memory and any(old):
                # The launch writes over the blobs, so it is itself a part of the commit.
                self._turn.checkpoint()
                with state.committing():
                    stores, fetches = self._timed(compiled, buffers, memory.writable(old), _go_on)
                    self._commit(stretch, memory.adopt(stores, old), fetches)
                return []
            stores, fetches = self._timed(compiled, buffers, nothing, self._turn.checkpoint)
            if not stretch.is_last:
                self._keep_in_registers(stretch, memory.adopt(stores, old))
                return fetches
            with state.committing():
                self._commit(stretch, memory.adopt(stores, old), fetches)
            return []

    def _timed(
        self,
        compiled: Compiled,
        buffers: list[Any],
        replaced: Sequence[Buffer | None],
        checkpoint: Callable[[], None],
    ) -> tuple[list[Buffer], list[np.ndarray]]:
        run, program = compiled.executable.run, compiled.stretch.program
        if recorder := current_recorder.get():
            if recorder.by_operator:  # given up half way, it would count kernels twice
                self._turn.expect_delay()
            run = functools.partial(recorder.run, self._device.name, program, compiled.executable)
        started_at = time.monotonic()
        compiled.seconds = math.inf  # unless it gets to its end
        results = run(buffers, replaced, checkpoint)
        compiled.seconds = time.monotonic() - started_at
        return results

    def _keep_in_registers(self, stretch: Stretch, fresh: Mapping[int, Stored]) -> None:
        memory, holder = self._caller.account.memory, self._caller.holder
        for position, tensor in fresh.items():
            register = stretch.stores[position]
            self._registers[register] = tensor
            self._register_charges[register] = memory.charge(
                tensor.nbytes, "", Kind.IN_TRANSIT, holder
            )

    def _commit(
        self, last: Stretch, fresh: Mapping[int, Stored], fetches: list[np.ndarray]
    ) -> None:
        """The outputs are charged past the quota if need be: the run has had room for them."""
        outputs, memory = self._outputs, self._caller.account.memory
        changes: dict[Key, Stored] = {}
        for position, tensor in fresh.items():
            if isinstance(key := last.stores[position], int):
                outputs.tensors.append(tensor)
                outputs.charges.append(memory.charge(tensor.nbytes))
            else:
                changes[key] = tensor
        if not self._hold:
            outputs.tensors += fetches[: len(self._function.graph.outputs)]
            if nbytes := sum([tensor.nbytes for tensor in outputs.tensors]):
                charge = memory.charge(nbytes, "", Kind.IN_TRANSIT, self._caller.holder)
                outputs.charges.append(charge)
        self._state.commit(changes, outputs)

    def _unnamed(self, key: Key) -> Tensor:
        return self._state.stream(key) if isinstance(key, Stream) else self._registers[key]


def _go_on() -> None:
    """The checkpoint of a launch that may neither stop nor wait."""


def describe(
    blobs: Mapping[str, Stored], function: Function, feeds: Sequence[Spec], turn: Turn
) -> list[Spec]:
    """The specs of a function's outputs, if lowering alone can tell them."""
    with current_caller.get().metering(_LOWERING, turn.checkpoint) as meter:
        scope = Scope(function, blobs, Cutter(function, None, meter))
        return [output.spec for output in scope.lower(list(map(Feed, feeds))).outputs]


def _extended(route: Route | None, fetches: list[np.ndarray]) -> Route | None:
    if route is None or len(route) >= _MAX_ROUTE_STRETCHES:
        return None
    if sum(fetch.nbytes for fetch in fetches) > _MAX_ROUTE_VALUE_BYTES:
        return None
    return (*route, b"".join(fetch.tobytes() for fetch in fetches))
