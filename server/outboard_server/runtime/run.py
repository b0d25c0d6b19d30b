"""One run of a function: all or nothing, and without lowering if an earlier run showed the way.

A route is a function's signature followed by the values that lowering has read so far. Lowering
is deterministic, so the route decides the next stretch.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from outboard.errors import BY_REASON, DtypeError, quoted
from outboard_kernels.backend import Backend, Buffer, GuardFailed
from outboard_kernels.program import Spec
from outboard_server.compiler.scope import Scope
from outboard_server.compiler.stretches import Cutter, Feed, Stretch
from outboard_server.graph.model import Function
from outboard_server.primitives import Key
from outboard_server.runtime.device import Compiled, Device
from outboard_server.runtime.state import State

# Past these, as in a long loop, a run goes on by lowering, though still with cached executables.
_MAX_ROUTE_STRETCHES = 64
_MAX_ROUTE_VALUE_BYTES = 4096

Route = tuple[Hashable, ...]


class Options(NamedTuple):
    owner: str = ""  # of the seeded random streams
    hold: bool = False  # whether the outputs stay on the device
    dry: bool = False  # whether to commit nothing


class Run:
    def __init__(
        self,
        device: Device,
        state: State,
        function: Function,
        inputs: Sequence[np.ndarray | Buffer],
        options: Options,
        checkpoint: Callable[[], None],
    ) -> None:
        self._device = device
        self._state = state
        self._function = function
        self._inputs = [
            _moved(x, state.home, device.backend) if isinstance(x, Buffer) else x for x in inputs
        ]
        self._options = options
        self._checkpoint = checkpoint
        self._at_hand: dict[Key, Any] = {}  # registers, and what has been brought from the state
        self._route: Route | None = None

    def execute(self) -> list[Any]:
        """Commit the function's assignments, and give its outputs as arrays or held buffers."""
        feeds = [
            Feed(x.spec, on_host=False) if isinstance(x, Buffer) else Feed(Spec(x.dtype, x.shape))
            for x in self._inputs
        ]
        found = map(self._state.blobs.get, self._function.blobs_read)
        blobs = (buffer and buffer.spec for buffer in found)
        signature = (self._function.handle, self._options.hold, len(feeds), *feeds, *blobs)

        self._start(signature)
        while self._route and (compiled := self._device.recall(self._route)):
            results = self._advance(compiled)
            if compiled.stretch.is_last:
                return results

        # Off the known routes. Only a last stretch changes anything, so simply start again.
        self._start(signature)
        cutter = Cutter(self._function, self._compile_and_advance)
        scope = Scope(self._function, self._state.blobs, cutter, self._checkpoint)
        return cutter.finish(scope.lower(feeds), self._options.hold)

    def _start(self, signature: Hashable) -> None:
        self._at_hand = dict(enumerate(self._inputs))
        self._route = (signature,)

    def _compile_and_advance(self, stretch: Stretch) -> list[Any]:
        compiled = self._device.compile(stretch)
        if self._route:
            self._device.remember(self._route, compiled)
        return self._advance(compiled)

    def _advance(self, compiled: Compiled) -> list[Any]:
        stretch, executable = compiled
        for register in stretch.released:
            del self._at_hand[register]
        arguments = [self._argument(key) for key in stretch.arguments]
        replaced = self._replaced(stretch)
        try:
            stores, fetches = executable.run(arguments, replaced, self._checkpoint)
        except GuardFailed as failure:
            guard = failure.instruction
            cause = str(failure.element).join(guard.param("message"))
            raise BY_REASON[guard.param("reason")](f"{guard.origin}: {cause}") from None
        if stretch.is_last:
            return self._commit(stretch, stores, fetches)
        self._at_hand.update(zip(stretch.stores, stores, strict=True))
        self._route = _extended(self._route, fetches)
        return fetches

    def _commit(self, last: Stretch, stores: list[Buffer], fetches: list[np.ndarray]) -> list[Any]:
        at_home = (_moved(new, self._device.backend, self._state.home) for new in stores)
        stored = dict(zip(last.stores, at_home, strict=True))
        if not self._options.dry:
            self._state.commit(stored, self._options.owner)
        if self._options.hold:
            return [buffer for key, buffer in stored.items() if isinstance(key, int)]
        return fetches[: len(self._function.graph.outputs)]

    def _argument(self, key: Key) -> Buffer | np.ndarray:
        if key not in self._at_hand:
            stored = self._stored(key)
            assert stored, "lowering, or the signature, has seen that it exists"
            self._at_hand[key] = _moved(stored, self._state.home, self._device.backend)
        return self._at_hand[key]

    def _stored(self, key: Key) -> Buffer | None:
        return None if isinstance(key, int) else self._state.get(key, self._options.owner)

    def _replaced(self, stretch: Stretch) -> list[Buffer | None]:
        """The buffers whose memory the stretch's stores may take over."""
        old = [None if self._options.dry else self._stored(key) for key in stretch.stores]
        if not self._function.may_change_dtypes:
            _require_same_dtypes(stretch, old)
        return old if self._device.backend is self._state.home else [None] * len(old)


def describe(
    state: State, function: Function, feeds: Sequence[Spec], checkpoint: Callable[[], None]
) -> list[Spec]:
    """The specs of a function's outputs, if lowering alone can tell them."""
    scope = Scope(function, state.blobs, Cutter(function, None), checkpoint)
    return [output.spec for output in scope.lower(list(map(Feed, feeds))).outputs]


def _moved(buffer: Buffer, source: Backend, target: Backend) -> Buffer:
    return buffer if source is target else target.upload(source.download(buffer))


def _extended(route: Route | None, fetches: list[np.ndarray]) -> Route | None:
    if route is None or len(route) >= _MAX_ROUTE_STRETCHES:
        return None
    if sum(fetch.nbytes for fetch in fetches) > _MAX_ROUTE_VALUE_BYTES:
        return None
    return (*route, b"".join(fetch.tobytes() for fetch in fetches))


def _require_same_dtypes(stretch: Stretch, replaced: Sequence[Buffer | None]) -> None:
    """A changed dtype is nearly always an accident of promotion, and would lose or waste bits."""
    program = stretch.program
    for index, old in enumerate(replaced):
        new = program.instructions[program.stores[index]].spec.dtype
        if old is not None and old.spec.dtype != new and stretch.origins:
            raise DtypeError(
                f"{stretch.origins[index]}: would change the blob "
                f"{quoted(str(stretch.stores[index]))} from {old.spec.dtype} to {new}; "
                "cast the new value, or feed the blob anew"
            )
