"""One run of a function: all or nothing, and without lowering if an earlier run showed the way.

A route is a function's signature followed by the values that lowering has read so far. Lowering
is deterministic, so the route decides the next stretch.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

import numpy as np

from outboard.errors import BY_REASON, DataDependentError, DtypeError, quoted
from outboard_kernels.backend import Backend, Buffer, GuardFailed
from outboard_kernels.program import Spec
from outboard_server.compiler.scope import Scope
from outboard_server.compiler.stretches import Cutter, Stretch
from outboard_server.graph.model import Function
from outboard_server.primitives import Key
from outboard_server.runtime.device import Compiled, Device
from outboard_server.runtime.state import State

# Past these, as in a long loop, a run goes on by lowering, though still with cached executables.
_MAX_ROUTE_STRETCHES = 64
_MAX_ROUTE_VALUE_BYTES = 4096

Route = tuple[Hashable, ...]


class Run:
    def __init__(
        self,
        device: Device,
        state: State,
        function: Function,
        feeds: Sequence[np.ndarray],
        owner: str,
        checkpoint: Callable[[], None],
    ) -> None:
        self._device = device
        self._state = state
        self._function = function
        self._feeds = feeds
        self._owner = owner
        self._checkpoint = checkpoint
        self._feed_specs = [Spec(feed.dtype, feed.shape) for feed in feeds]
        self._at_hand: dict[Key, Any] = {}  # registers, and what has been brought from the state
        self._route: Route | None = None

    def execute(self) -> list[np.ndarray]:
        """Commit the function's assignments, and give its outputs."""
        found = map(self._state.blobs.get, self._function.blobs_read)
        signature = (self._function.handle, *self._feed_specs, *(b and b.spec for b in found))

        self._start(signature)
        while self._route and (compiled := self._device.recall(self._route)):
            fetches = self._advance(compiled)
            if compiled.stretch.is_last:
                return fetches

        # Off the known routes. Only a last stretch changes anything, so simply start again.
        self._start(signature)
        cutter = Cutter(self._function, self._compile_and_advance)
        scope = Scope(self._function, self._state.blobs, cutter, self._checkpoint)
        return cutter.finish(*scope.lower(self._feed_specs))

    def _start(self, signature: Hashable) -> None:
        self._at_hand = dict(enumerate(self._feeds))
        self._route = (signature,)

    def _compile_and_advance(self, stretch: Stretch) -> list[np.ndarray]:
        compiled = self._device.compile(stretch)
        if self._route:
            self._device.remember(self._route, compiled)
        return self._advance(compiled)

    def _advance(self, compiled: Compiled) -> list[np.ndarray]:
        stretch, executable = compiled
        for register in stretch.released:
            del self._at_hand[register]
        arguments = [self._argument(key) for key in stretch.arguments]
        replaced = self._replaced(stretch)
        try:
            stores, fetches = executable.run(arguments, replaced, self._checkpoint)
        except GuardFailed as failure:
            guard = failure.instruction
            cause = guard.param("message").replace("{}", str(failure.element), 1)
            raise BY_REASON[guard.param("reason")](f"{guard.origin}: {cause}") from None
        if stretch.is_last:
            stores = [_moved(new, self._device.backend, self._state.home) for new in stores]
            changes: dict[Any, Buffer] = dict(zip(stretch.stores, stores, strict=True))
            self._state.commit(changes, self._owner)
        else:
            self._at_hand.update(zip(stretch.stores, stores, strict=True))
            self._route = _extended(self._route, fetches)
        return fetches

    def _argument(self, key: Key) -> Buffer | np.ndarray:
        if key not in self._at_hand:
            stored = self._stored(key)
            assert stored, "lowering, or the signature, has seen that it exists"
            self._at_hand[key] = _moved(stored, self._state.home, self._device.backend)
        return self._at_hand[key]

    def _stored(self, key: Key) -> Buffer | None:
        return None if isinstance(key, int) else self._state.get(key, self._owner)

    def _replaced(self, stretch: Stretch) -> list[Buffer | None]:
        """The buffers whose memory the stretch's stores may take over."""
        old = [self._stored(key) for key in stretch.stores]
        if not self._function.may_change_dtypes:
            _require_same_dtypes(stretch, old)
        return old if self._device.backend is self._state.home else [None] * len(old)


def describe(
    state: State, function: Function, feeds: Sequence[Spec], checkpoint: Callable[[], None]
) -> list[Spec]:
    """The specs of a function's outputs, if lowering alone can tell them."""

    def refuse(stretch: Stretch) -> NoReturn:
        raise DataDependentError("its shape depends on data, so it is not known while tracing")

    scope = Scope(function, state.blobs, Cutter(function, refuse), checkpoint)
    outputs, _ = scope.lower(feeds)
    return [output.spec for output in outputs]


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
