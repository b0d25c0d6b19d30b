"""One run of a function: all or nothing, and without lowering if an earlier run showed the way.

A route is a function's signature followed by the values that lowering has read so far. Lowering
is deterministic, so the route decides the next stretch.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NoReturn

import numpy as np

from outboard.errors import BY_REASON, DataDependentError, DtypeError, quoted
from outboard_kernels.backend import Buffer, GuardFailed
from outboard_kernels.program import Spec
from outboard_server.compiler.scope import Scope
from outboard_server.compiler.stretches import Cutter, Stretch
from outboard_server.graph.model import Function
from outboard_server.runtime.device import Compiled, Device

# Past these, as in a long loop, a run goes on by lowering, though still with cached executables.
_MAX_ROUTE_STRETCHES = 64
_MAX_ROUTE_VALUE_BYTES = 4096

Route = tuple[Hashable, ...]


class Run:
    def __init__(
        self,
        device: Device,
        blobs: dict[str, Buffer],
        function: Function,
        feeds: Sequence[np.ndarray],
        checkpoint: Callable[[], None],
    ) -> None:
        self._device = device
        self._blobs = blobs
        self._function = function
        self._feeds = feeds
        self._checkpoint = checkpoint
        self._feed_specs = [Spec(feed.dtype, feed.shape) for feed in feeds]
        self._registers: dict[int | str, Buffer | np.ndarray] = {}
        self._route: Route | None = None

    def execute(self) -> list[np.ndarray]:
        """Commit the function's assignments, and give its outputs."""
        found = (self._blobs.get(name) for name in self._function.blobs_read)
        signature = (self._function.handle, *self._feed_specs, *(b and b.spec for b in found))

        self._start(signature)
        while self._route and (compiled := self._device.recall(self._route)):
            fetches = self._advance(compiled)
            if compiled.stretch.is_last:
                return fetches

        # Off the known routes. Only a last stretch changes anything, so simply start again.
        self._start(signature)
        cutter = Cutter(self._function, self._compile_and_advance)
        scope = Scope(self._function, self._blobs, cutter, self._checkpoint)
        return cutter.finish(*scope.lower(self._feed_specs))

    def _start(self, signature: Hashable) -> None:
        self._registers = dict(enumerate(self._feeds))
        self._route = (signature,)

    def _compile_and_advance(self, stretch: Stretch) -> list[np.ndarray]:
        compiled = self._device.compile(stretch)
        if self._route:
            self._device.remember(self._route, compiled)
        return self._advance(compiled)

    def _advance(self, compiled: Compiled) -> list[np.ndarray]:
        stretch, executable = compiled
        for register in stretch.released:
            del self._registers[register]
        arguments = [
            self._blobs[key] if isinstance(key, str) else self._registers[key]
            for key in stretch.arguments
        ]
        replaced = [
            self._blobs.get(key) if isinstance(key, str) else None for key in stretch.stores
        ]
        if stretch.is_last:
            _require_same_dtypes(stretch, replaced)
        try:
            stores, fetches = executable.run(arguments, replaced, self._checkpoint)
        except GuardFailed as failure:
            guard = failure.instruction
            cause = guard.param("message").replace("{}", str(failure.element), 1)
            raise BY_REASON[guard.param("reason")](f"{guard.origin}: {cause}") from None
        if stretch.is_last:
            self._blobs.update(zip(map(str, stretch.stores), stores, strict=True))
        else:
            self._registers.update(zip(stretch.stores, stores, strict=True))
            self._route = _extended(self._route, fetches)
        return fetches


def describe(
    blobs: dict[str, Buffer],
    function: Function,
    feeds: Sequence[Spec],
    checkpoint: Callable[[], None],
) -> list[Spec]:
    """The specs of a function's outputs, if lowering alone can tell them."""

    def refuse(stretch: Stretch) -> NoReturn:
        raise DataDependentError("its shape depends on data, so it is not known while tracing")

    scope = Scope(function, blobs, Cutter(function, refuse), checkpoint)
    outputs, _ = scope.lower(feeds)
    return [output.spec for output in outputs]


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
