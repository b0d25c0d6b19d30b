"""Compiles segments for one device, and keeps them and their templates."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from outboard_kernels.backend import (
    CompileLimitExceeded,
    Executable,
    Requester,
    TemplateCompiler,
)
from outboard_kernels.extents import Recording, Tape
from outboard_kernels.program import Program
from outboard_kernels.templates import Template
from outboard_protocol.errors import LimitError
from outboard_server.compiler.segments import Segment
from outboard_server.execution.conversions.finding import Conversion
from outboard_server.execution.lengths import Lengths, Pattern, Patterns
from outboard_server.execution.profiling.recorder import COMPILING, phase
from outboard_server.execution.quotas.accounts import Account
from outboard_server.execution.quotas.budget import Budget, Charge, Kind
from outboard_server.execution.quotas.caches import ChargedCache
from outboard_server.execution.residency import DeviceMemory, ManagedTensor
from outboard_server.execution.scheduling.time_slices import TimeSlice

_CACHE_BYTES = 512 << 20
_BYTES_PER_INSTRUCTION = 1000  # Python's objects take this, in the program and in its executable.
_BYTES_PER_ENTRY = 250  # of a recording
# A graph needs several templates if it takes another path past some length, say.
_TEMPLATES_PER_KEY = 8
# Filling a template again is cheap, so a large graph keeps only its last few lengths.
_FILLED_BYTES = 32 << 20


class Findings(NamedTuple):
    """What a run must know of a segment's lowering, even if another run has done that."""

    pattern: Pattern | None = None  # which extents were left open, if any
    conversions: tuple[Conversion, ...] = ()  # for a last segment, those on the whole path to it


class CompiledSegment:
    """A segment with its executable, and what each run of it needs to know."""

    def __init__(
        self,
        segment: Segment,
        findings: Findings,
        executable: Executable,
        constants: ManagedTensor | None,
    ) -> None:
        self.segment = segment
        self.findings = findings
        self.executable = executable
        self.constants = constants  # the executable's last argument
        self.is_last = segment.is_last
        self.seconds = math.inf  # how long its last run took
        program = segment.program
        self.store_specs = [program.instructions[store].spec for store in program.stores]
        self.in_place = list(program.chains())  # the numbers of the stores that are so updated
        self.fetch_bytes = sum(program.instructions[i].spec.nbytes for i in program.fetches)


@dataclass
class SegmentTemplate:
    """A segment for all the lengths at which a recording holds."""

    recording: Recording
    segment: Segment  # Its program is the template's.
    findings: Findings
    template: Template
    compiler: TemplateCompiler
    constants: ManagedTensor | None = None  # All its executables share them.

    @property
    def nbytes(self) -> int:
        recording = _BYTES_PER_ENTRY * len(self.recording.entries)
        return _nbytes(self.template.program) + recording + self.compiler.nbytes


class PlanCache:
    def __init__(self, memory: DeviceMemory, free_all: Callable[[], None]) -> None:
        """`free_all` is called if the device has no room for a compilation."""
        self.exact: ChargedCache[CompiledSegment] = ChargedCache(_CACHE_BYTES)  # by plan cache key
        self.patterns = Patterns()
        self._backend = memory.backend
        self._memory = memory
        self._free_all = free_all
        self._by_program: ChargedCache[CompiledSegment] = ChargedCache(_CACHE_BYTES)
        self._templates: ChargedCache[tuple[SegmentTemplate, ...]] = ChargedCache(_CACHE_BYTES)
        self._filled: ChargedCache[CompiledSegment] = ChargedCache(_FILLED_BYTES)

    def compile(
        self,
        segment: Segment,
        findings: Findings,
        plan_key: Hashable | None,
        account: Account,
        time_slice: TimeSlice,
    ) -> CompiledSegment:
        """Compile and cache a segment. Equal programs share an executable, from whatever graph."""
        program = segment.program
        shared = self._by_program.share_charge(program)
        earlier, charge = shared or (None, _charge(program, account))
        with charge:
            if earlier:
                segment = segment._replace(program=earlier.segment.program)
                compiled = CompiledSegment(segment, findings, earlier.executable, earlier.constants)
            else:
                compile = functools.partial(self._backend.compile, program)
                compiled = CompiledSegment(segment, findings, *self._compiled(compile, time_slice))
                self._by_program.put(program, compiled, charge)
            if plan_key:
                self.exact.put(plan_key, compiled, charge)
        return compiled

    def keep_template(
        self,
        key: Hashable,
        segment: Segment,
        findings: Findings,
        template: Template,
        tape: Tape,
        account: Account,
    ) -> None:
        """Cache a segment that was lowered with extents, beside the few last used."""
        if recording := tape.recording():
            segment = segment._replace(program=template.program)
            new = SegmentTemplate(
                recording, segment, findings, template, self._backend.compiler_for(template)
            )
            others = (self._templates.get(key) or ())[: _TEMPLATES_PER_KEY - 1]
            self._keep(key, (new, *others), account)

    def from_template(
        self, key: Hashable, lengths: Lengths, account: Account, time_slice: TimeSlice
    ) -> CompiledSegment | None:
        """Return the segment for these lengths, if one of the key's templates holds for them."""
        if compiled := self._filled.get((key, lengths.values)):
            return compiled
        time_slice.expect_delay()
        for kept in (templates := self._templates.get(key) or ()):
            if (sizes := kept.recording.replay(lengths.values)) is not None:
                with _charge(kept.template.program, account) as charge:
                    segment = kept.segment._replace(program=kept.template.filled(sizes))
                    compile = functools.partial(kept.compiler, segment.program, sizes)
                    nbytes = kept.compiler.nbytes
                    executable, kept.constants = self._compiled(compile, time_slice, kept.constants)
                    if kept is not templates[0] or kept.compiler.nbytes != nbytes:
                        others = (other for other in templates if other is not kept)
                        self._keep(key, (kept, *others), account)
                    compiled = CompiledSegment(segment, kept.findings, executable, kept.constants)
                    self._filled.put((key, lengths.values), compiled, charge)
                return compiled
        return None

    def forget(self, budget: Budget | None = None) -> None:
        """Drop the plans that count in a budget, or all."""
        for cache in (self._by_program, self.exact, self._templates, self._filled, self.patterns):
            cache.forget(budget)

    def _keep(self, key: Hashable, templates: Sequence[SegmentTemplate], account: Account) -> None:
        """Cache a key's templates, the most recently used first, at what they now take."""
        nbytes = sum(template.nbytes for template in templates)
        with account.memory.charge(nbytes, "the plan", Kind.CACHED) as charge:
            self._templates.put(key, tuple(templates), charge)

    def _compiled(
        self,
        compile: Callable[[Requester], Executable],
        time_slice: TimeSlice,
        constants: ManagedTensor | None = None,
    ) -> tuple[Executable, ManagedTensor | None]:
        """Return an executable, and its constants, which the caller may have already."""
        requester = _SlicedRequester(time_slice, self._memory)

        def attempt() -> tuple[Executable, ManagedTensor | None]:
            executable = compile(requester)
            block = None if constants else executable.take_constants()
            return executable, constants if block is None else ManagedTensor(block)

        try:
            with phase(COMPILING):
                try:
                    return attempt()
                except MemoryError:
                    with requester.waiting():
                        self._free_all()
                return attempt()
        except CompileLimitExceeded as error:
            raise LimitError(f"{error}, and was stopped") from None


class _SlicedRequester(Requester):
    """A run that needs a program compiled, and shares the device with other users meanwhile."""

    def __init__(self, time_slice: TimeSlice, memory: DeviceMemory) -> None:
        self.user = time_slice.user
        self._time_slice = time_slice
        self._memory = memory

    def yield_point(self) -> None:
        self._time_slice.yield_point()

    def waiting(self) -> contextlib.AbstractContextManager[object]:
        return self._time_slice.set_aside()

    @contextlib.contextmanager
    def reserve(self, nbytes: int) -> Iterator[None]:
        while not (reservation := self._memory.reserve([], nbytes, self._time_slice.expect_delay)):
            self._time_slice.wait_for_memory()
        try:
            yield
        finally:
            reservation.release()


def _charge(program: Program, account: Account) -> Charge:
    return account.memory.charge(_nbytes(program), "the plan", Kind.CACHED)


def _nbytes(program: Program) -> int:
    instructions = [i for part in program.with_bodies() for i in part.instructions]
    constants = sum(i.spec.nbytes for i in instructions if i.primitive == "constant")
    return constants + _BYTES_PER_INSTRUCTION * len(instructions)
