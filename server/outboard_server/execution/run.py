"""One run of a function, without lowering if an earlier run showed the way.

A route is a function's signature followed by the values that lowering has read so far. Lowering
is deterministic, so the route decides the next stretch.
"""

import functools
import math
import time
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from outboard.errors import BY_REASON
from outboard_kernels.backend import GuardFailed
from outboard_kernels.program import Spec
from outboard_server.compiler.scope import Scope
from outboard_server.compiler.stretches import Cutter, Feed, Stretch
from outboard_server.execution.device import Compiled, Device
from outboard_server.execution.residency import Reservation, Stored
from outboard_server.graph.model import Function
from outboard_server.primitives import Key, Stream
from outboard_server.profiling.recorder import HOST, LOWERING, current_recorder, phase
from outboard_server.quotas.accounts import Account
from outboard_server.scheduling.turns import Turn

# Past these, as in a long loop, a run goes on by lowering, though still with cached executables.
_MAX_ROUTE_STRETCHES = 64
_MAX_ROUTE_VALUE_BYTES = 4096
_BRIEF_SECONDS = 0.003  # past which a stretch is no work for a `BriefTurn`

Route = tuple[Hashable, ...]
Tensor = np.ndarray | Stored


class State(Protocol):
    """The blobs and streams that a run works on."""

    @property
    def blobs(self) -> Mapping[str, Stored]: ...

    def stream(self, stream: Stream) -> Stored: ...

    def pause(self) -> None:
        """Called now and then while lowering, when no write is under way."""

    def to_be_replaced(self, last: Stretch, specs: list[Spec]) -> list[Stored | None]:
        """What each store, of these specs, will replace. Raises if they may not be made."""


class Outcome(NamedTuple):
    """Blobs and streams that could take their new values in place have them, so commit the rest."""

    outputs: list[Tensor]
    changes: dict[Key, Stored]  # the rest
    has_assigned: bool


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
    def __init__(
        self,
        device: Device,
        turn: Turn,
        account: Account,
        state: State,
        function: Function,
        inputs: Sequence[Tensor],
        hold: bool,
    ) -> None:
        """With `hold`, the outputs stay on the device."""
        self._device = device
        self._turn = turn
        self._account = account
        self._state = state
        self._function = function
        self._inputs = inputs
        self._hold = hold
        self._registers: dict[Key, Tensor] = {}
        self._changes: dict[Key, Stored] = {}
        self._has_assigned = False
        self._route: Route | None = None

    def execute(self) -> Outcome:
        feeds = [
            Feed(x.spec, on_host=False) if isinstance(x, Stored) else Feed(Spec(x.dtype, x.shape))
            for x in self._inputs
        ]
        blobs = map(self._state.blobs.get, self._function.blobs_read)
        specs = tuple([blob and blob.spec for blob in blobs])
        signature = _Signature(self._function.handle, self._hold, tuple(feeds), specs)

        self._start(signature)
        while self._route and (compiled := self._device.recall(self._route)):
            results = self._advance(compiled)
            if compiled.stretch.is_last:
                return Outcome(results, self._changes, self._has_assigned)

        # Off the known routes. Only a last stretch changes anything, so simply start again.
        self._turn.expect_delay()
        self._start(signature)
        cutter = Cutter(self._function, self._compile_and_advance, self._checkpoint)
        scope = Scope(self._function, self._state.blobs, cutter)
        with phase(LOWERING):
            results = cutter.finish(scope.lower(feeds), self._hold)
        return Outcome(results, self._changes, self._has_assigned)

    def _checkpoint(self) -> None:
        self._turn.checkpoint()
        self._state.pause()

    def _start(self, signature: Hashable) -> None:
        self._registers = dict(enumerate(self._inputs))
        self._route = (signature,)

    def _compile_and_advance(self, stretch: Stretch) -> list[Tensor]:
        compiled = self._device.compile(stretch, self._account, self._turn)
        if self._route:
            self._device.remember(self._route, compiled, self._account)
        with phase(HOST):
            return self._advance(compiled)

    def _advance(self, compiled: Compiled) -> list[Tensor]:
        stretch = compiled.stretch
        if compiled.seconds > _BRIEF_SECONDS or not stretch.is_last:
            self._turn.expect_delay()
        for register in stretch.released:
            del self._registers[register]
        peak_bytes = compiled.executable.peak_bytes
        with self._turn.wait_for(lambda: self._account.charge_for_run(peak_bytes)):
            fresh, fetches = self._launch_or_explain(compiled)
        registers = []
        for position, tensor in fresh.items():
            if isinstance(key := stretch.stores[position], int):
                tensor.paid_by = self._account.memory.charge(tensor.spec.nbytes)
                registers.append(self._registers.setdefault(key, tensor))
            else:
                self._changes[key] = tensor
        if not stretch.is_last:
            self._route = _extended(self._route, fetches)
            return [*fetches]
        self._has_assigned = len(stretch.stores) > len(registers)
        return registers if self._hold else [*fetches[: len(self._function.graph.outputs)]]

    def _launch_or_explain(self, compiled: Compiled) -> tuple[dict[int, Stored], list[np.ndarray]]:
        try:
            try:
                return self._launch(compiled)
            except MemoryError:
                self._turn.expect_delay()
                self._device.free_all()
            return self._launch(compiled)
        except GuardFailed as failure:
            guard = failure.instruction
            cause = str(failure.element).join(guard.param("message"))
            raise BY_REASON[guard.param("reason")](f"{guard.origin}: {cause}") from None

    def _launch(self, compiled: Compiled) -> tuple[dict[int, Stored], list[np.ndarray]]:
        """Gives the stores that are new tensors, by position, and the fetches."""
        stretch, executable, memory = compiled.stretch, compiled.executable, self._device.memory
        blobs = self._state.blobs
        arguments = [blobs[k] if type(k) is str else self._unnamed(k) for k in stretch.arguments]
        if compiled.constants:
            arguments.append(compiled.constants)
        stored = [argument for argument in arguments if type(argument) is Stored]
        old: list[Stored | None] = [None] * len(stretch.stores)
        if stretch.is_last:
            old = self._state.to_be_replaced(stretch, compiled.store_specs)
        run = executable.run
        if recorder := current_recorder.get():
            if recorder.by_operator:  # given up half way, it would count kernels twice
                self._turn.expect_delay()
            run = functools.partial(recorder.run, self._device.name, stretch.program, executable)

        def reserve() -> Reservation | None:
            return memory.reserve(stored, executable.peak_bytes, self._turn.expect_delay)

        with self._turn.wait_for(reserve) as reservation:
            buffers, replaced = reservation.buffers(arguments), memory.writable(old)
            started_at = time.monotonic()
            compiled.seconds = math.inf  # unless it gets to its end
            stores, fetches = run(buffers, replaced, self._turn.checkpoint)
            compiled.seconds = time.monotonic() - started_at
            return memory.adopt(stores, old), fetches

    def _unnamed(self, key: Key) -> Tensor:
        return self._state.stream(key) if isinstance(key, Stream) else self._registers[key]


def describe(
    blobs: Mapping[str, Stored], function: Function, feeds: Sequence[Spec], turn: Turn
) -> list[Spec]:
    """The specs of a function's outputs, if lowering alone can tell them."""
    scope = Scope(function, blobs, Cutter(function, None, turn.checkpoint))
    return [output.spec for output in scope.lower(list(map(Feed, feeds))).outputs]


def _extended(route: Route | None, fetches: list[np.ndarray]) -> Route | None:
    if route is None or len(route) >= _MAX_ROUTE_STRETCHES:
        return None
    if sum(fetch.nbytes for fetch in fetches) > _MAX_ROUTE_VALUE_BYTES:
        return None
    return (*route, b"".join(fetch.tobytes() for fetch in fetches))
