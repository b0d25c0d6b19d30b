"""Cuts a run into segments, which are the programs that a device executes.

Most runs are one segment. An operator that reads a value while it is lowered (a condition, a count)
ends a segment there, and so does each trip of a loop. Registers, which are numbered slots of the
run, carry tensors to later segments. Only the last segment writes to blobs and random streams.

Rows of a tensor that stays on the host take two more segments: the device computes their positions,
and the host gathers them into a register.
"""

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from outboard_kernels.in_place import with_updates_in_place
from outboard_kernels.program import Program, Spec
from outboard_protocol.errors import DataDependentError
from outboard_server.compiler.graph.module import Module
from outboard_server.compiler.host_gathers import HostTensors
from outboard_server.compiler.metering import Meter
from outboard_server.compiler.primitives import ALIASES, Key, Place, Value, unpacking_steps
from outboard_server.compiler.simplify import build_program, needed_for

_BYTES_PER_REGISTER = 1500  # This is what Python's objects for a stored tensor take.


class Feed(NamedTuple):
    """What lowering knows of one of a run's arguments."""

    spec: Spec
    on_host: bool = True


class Lowered(NamedTuple):
    """What is left to compute when lowering ends."""

    outputs: list[Value]
    changes: dict[Key, Value]  # the final value of each blob and random stream that changes
    checks: list[Value]


class Segment(NamedTuple):
    """A program, with the keys that its arguments come from and that its stores go to."""

    program: Program
    arguments: tuple[Key, ...]
    stores: tuple[Key, ...]
    released: tuple[int, ...]  # the registers that neither this segment nor a later one needs
    origins: tuple[str, ...] | None = None  # each store's origin, in the last segment only
    is_host_gather: bool = False  # If true, it runs on the host, and only selects rows for a GPU.

    @property
    def is_last(self) -> bool:
        return self.origins is not None


class Segmenter:
    """Builds segments and passes them to `run`, which returns their fetches.

    If `run` is None, the lowering only describes, and reading a value raises `DataDependentError`.
    """

    def __init__(
        self,
        module: Module,
        run: Callable[[Segment], list[Any]] | None,
        meter: Meter,
        on_host: HostTensors | None = None,
    ) -> None:
        self.meter = meter
        self.on_host = on_host or HostTensors()
        self.is_describing = run is None
        self._module = module
        self._run = run or _refuse
        self._registers = itertools.count()
        self._released: list[int] = []

    def feed_place(self, on_host: bool) -> Place:
        """Return the place of the next feed. The feeds fill a run's first registers."""
        return Place(next(self._registers), on_host)

    def read(self, value: Value, named: Sequence[Value]) -> np.ndarray:
        """Compute and return `value`. Those of `named` that it needs are kept in registers."""
        on_the_way = needed_for([value], self.meter.yield_point)
        kept = [v for v in named if v in on_the_way and v.is_pending and not v.follows_extents]
        # A loop's other results come with those that are needed now, so it need not run again.
        if loops := {v for v in on_the_way if v.primitive == "loop"}:
            later = sorted(needed_for(named, self.meter.yield_point), key=lambda v: v.serial)
            kept += [v for v in later if v.is_pending and not loops.isdisjoint(v.operands)]
        return self._cut(kept, [value])[0]

    def settle(self, values: Iterable[Value]) -> None:
        """Put the values in registers, even folded ones: a counter would change every plan."""
        pending = [
            value
            for value in values
            if (value.place is None or value.place.on_host) and not _is_literal(value)
        ]
        if pending:
            self._cut(pending, [])

    def finish(self, lowered: Lowered) -> list[Any]:
        """Run the last segment, which alone writes to blobs and random streams.

        Carried outputs go to the registers of the first feeds, and held ones to new registers,
        as its last stores. The other outputs are its first fetches.
        """
        outputs, changes, checks = lowered
        carried, kept = self._module.carried, self._module.carried + self._module.held
        changes = {**changes, **dict(enumerate(outputs[:carried]))}
        changes = {key: value for key, value in changes.items() if not _is_held_by(key, value)}
        stored = changes | {next(self._registers): output for output in outputs[carried:kept]}
        self._gather_on_host([*stored.values(), *outputs[kept:], *checks])
        segment = self._segment(list(stored.values()), tuple(stored), outputs[kept:] + checks)
        origins = tuple(value.origin for value in stored.values())
        program = with_updates_in_place(segment.program)
        return self._run(segment._replace(program=program, origins=origins))

    def _cut(self, kept: Sequence[Value], fetched: Sequence[Value]) -> list[np.ndarray]:
        """Run a segment that stores `kept` in registers, and return the contents of `fetched`."""
        # A packed matrix is read again where it is needed, and never kept as floats. Nor is a view
        # of a tensor that stays on the host ever copied.
        kept = [x for x in kept if not unpacking_steps(x) and self.on_host.source_of(x) is None]
        self._gather_on_host([*kept, *fetched])
        return self._store(kept, fetched)

    def _gather_on_host(self, results: Sequence[Value]) -> None:
        """Put in registers the parts that these results need of the tensors on the host."""
        if not self.on_host.keys:
            return
        for part in self.on_host.parts(needed_for(results, self.meter.yield_point), results):
            for positions in part.operands[1:]:  # Only a gather has any.
                if positions.is_pending and not positions.follows_extents:
                    self._store([positions], [])
            self._store([part], [], is_host_gather=True)

    def _store(
        self, kept: Sequence[Value], fetched: Sequence[Value], is_host_gather: bool = False
    ) -> list[np.ndarray]:
        bases = {value: _base(value) for value in kept}
        stored = [b for b in dict.fromkeys(bases.values()) if b.place is None or b.place.on_host]
        for value in stored:
            value.count(_BYTES_PER_REGISTER)
        registers = tuple(next(self._registers) for _ in stored)
        segment = self._segment(stored, registers, fetched)
        fetches = self._run(segment._replace(is_host_gather=is_host_gather))
        for value, register in zip(stored, registers, strict=True):
            value.place = Place(register)
            weakref.finalize(value.place, self._released.append, register).atexit = False
        for value in (*stored, *bases):
            value.place = bases.get(value, value).place
            value.known, value.follows_extents, value.numbers = None, False, None
            if not self._module.differentiates:  # Without this, a long loop would fill memory.
                value.operands = ()
        return fetches

    def _segment(
        self, stored: Sequence[Value], keys: tuple[Key, ...], fetched: Sequence[Value]
    ) -> Segment:
        program, places = build_program(stored, fetched, self._module.tf32, self.meter)
        released = tuple(self._released.pop() for _ in range(len(self._released)))
        indices = {place.key: index for index, place in enumerate(places)}
        program = program._replace(overwrites=tuple(map(indices.get, keys)))
        return Segment(program, tuple(place.key for place in places), keys, released)


def _refuse(segment: Segment) -> NoReturn:
    raise DataDependentError("its shape depends on data, so it is not known while tracing")


def _base(value: Value) -> Value:
    """Return the value that this one is an alias of, and can share a register with."""
    while value.place is None and value.primitive in ALIASES:
        value = value.operands[0]
    return value


def _is_held_by(key: Key, value: Value) -> bool:
    """Return whether `key` held this value before the run, so that it needs no storing."""
    place = _base(value).place
    return place is not None and place.key == key


def _is_literal(value: Value) -> bool:
    return value.place is None and _base(value).primitive == "constant"
