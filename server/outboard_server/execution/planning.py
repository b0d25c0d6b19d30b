"""Finds a run's segments, one after another: in the plan cache, or else by lowering.

Lowering is deterministic, so what it has seen so far decides which segment comes next. That is the
plan cache's key: the module's signature, followed by the values that lowering has read. A warm run
finds each of its segments under such a key, and lowers nothing. Nor does a run at new lengths, once
there are templates under the same keys, with the signature's pattern in place of the signature.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from outboard_kernels.extents import Tape
from outboard_kernels.program import Spec
from outboard_kernels.templates import Template
from outboard_server.compiler.graph.module import Module
from outboard_server.compiler.primitives import BlobKey
from outboard_server.compiler.scope import HasSpec, Scope
from outboard_server.compiler.segments import Feed, Segment, Segmenter
from outboard_server.execution.conversions.finding import Conversion, find_uses
from outboard_server.execution.conversions.reading import reading_copies
from outboard_server.execution.device import Device
from outboard_server.execution.lengths import Lengths, Pattern, Series, Signature
from outboard_server.execution.plan_cache import CompiledSegment, Findings, PlanCache
from outboard_server.execution.profiling.recorder import HOST, LOWERING, phase
from outboard_server.execution.residency import ManagedTensor
from outboard_server.execution.scheduling.callers import current_caller
from outboard_server.execution.scheduling.time_slices import TimeSlice

# Past these, as in a long loop, a run goes on by lowering, though still with cached executables.
_MAX_KEY_SEGMENTS = 64
_MAX_KEY_VALUE_BYTES = 4096
_LOWERING = "lowering the graph"

# The values that lowering has read after each segment. They go with the pattern of its lowering,
# since with other extents left open it may have left other values in the registers.
Reads = tuple[tuple[Pattern | None, bytes], ...]


class Planning:
    """One run's way through the plan cache."""

    def __init__(
        self,
        device: Device,
        time_slice: TimeSlice,
        module: Module,
        blobs: Mapping[Any, ManagedTensor],
        series: Series,
        signature: Signature,
        copies: Mapping[Conversion, int],
    ) -> None:
        """`copies` has the register of each converted weight that the run is to read."""
        self._device, self._time_slice, self._module = device, time_slice, module
        self._blobs, self._copies = blobs, copies
        self._series, self._signature = series, signature
        self._caller = current_caller.get()
        # There may be hundreds of specs. A frozenset hashes them once, and a tuple at each use.
        self._exact = frozenset([signature])
        self._reads: Reads | None = ()  # None once they are too many for a key

    def cached(self) -> CompiledSegment | None:
        """Return the next segment, if the cache has it or a template for it."""
        if (reads := self._reads) is None:
            return None
        compiled = self._cached_in(self._device.plans, reads)
        if compiled is None and self._signature.on_host.keys:
            return self._cached_in(self._device.host.plans, reads)
        return compiled

    def _cached_in(self, plans: PlanCache, reads: Reads) -> CompiledSegment | None:
        compiled = plans.exact.get((self._exact, reads))
        if compiled or (lengths := self._lengths).pattern is None:
            return compiled
        key = lengths.pattern, reads
        return plans.from_template(key, lengths, self._caller.account, self._time_slice)

    def note(self, done: CompiledSegment, fetches: Sequence[np.ndarray]) -> None:
        """Move on past a segment that has run, and has given these values."""
        reads, nbytes = self._reads, sum(fetch.nbytes for fetch in fetches)
        if reads is None or len(reads) + 1 >= _MAX_KEY_SEGMENTS or nbytes > _MAX_KEY_VALUE_BYTES:
            self._reads = None
        else:
            self._reads = (
                *reads,
                (done.findings.pattern, b"".join(fetch.tobytes() for fetch in fetches)),
            )

    def lower(self, advance: Callable[[CompiledSegment], list[np.ndarray]]) -> None:
        """Start again from the first segment, and have `advance` run each as it is compiled."""
        self._time_slice.expect_delay()
        self._reads, tape = (), Tape(self._lengths.values)
        signature = self._lengths.with_extents(tape)
        read = zip(self._module.all_blobs_read, signature.blobs, strict=True)
        blobs: dict[BlobKey, HasSpec] = {**self._blobs}
        blobs |= {name: Feed(spec) for name, spec in read if spec}
        found: dict[Conversion, None] = {}

        def run(segment: Segment) -> list[np.ndarray]:
            uses = find_uses(segment, self._device.backend)
            found.update(dict.fromkeys(use.conversion for use in uses.values()))
            assigned = set(segment.stores)
            steady = (each for each in found if assigned.isdisjoint(each.segment.arguments))
            findings = Findings(self._lengths.pattern, tuple(steady) if segment.is_last else ())
            compiled = self._compile(reading_copies(segment, uses, self._copies), findings, tape)
            with phase(HOST):
                return advance(compiled)

        metering = self._caller.metering(_LOWERING, self._time_slice.yield_point)
        with metering as meter, phase(LOWERING):
            segmenter = Segmenter(self._module, run, meter, signature.on_host)
            scope = Scope(self._module, blobs, segmenter)
            scope.run(list(signature.feeds))

    @functools.cached_property
    def _lengths(self) -> Lengths:
        patterns = self._device.plans.patterns
        return patterns.lengths_of(self._series, self._signature, self._caller.account)

    def _compile(self, segment: Segment, findings: Findings, tape: Tape) -> CompiledSegment:
        """Compile a segment for the present lengths, and keep its template if it has extents."""
        plans, account = self._device.running(segment).plans, self._caller.account
        pattern, reads = findings.pattern, self._reads
        if pattern:
            template = Template.of(segment.program)
            segment = segment._replace(program=template.filled(tape.sizes))
            if reads is not None:
                plans.keep_template((pattern, reads), segment, findings, template, tape, account)
        key = None if reads is None else (self._exact, reads)
        return plans.compile(segment, findings, key, account, self._time_slice)


def output_specs(
    blobs: Mapping[Any, ManagedTensor], module: Module, feeds: Sequence[Spec], time_slice: TimeSlice
) -> list[Spec]:
    """Return the specs of a module's outputs, if lowering alone can tell them."""
    with current_caller.get().metering(_LOWERING, time_slice.yield_point) as meter:
        scope = Scope(module, blobs, Segmenter(module, None, meter))
        return scope.output_specs(list(map(Feed, feeds)))
