"""Runs a step, committing nothing, until it is warm, and then has its kernels timed."""

import time
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from outboard._src.profiling.profile import Profile
from outboard._src.profiling.records import Split
from outboard._src.trace_cache.cache import TraceCache, Traced
from outboard._src.trace_cache.calls import Call
from outboard._src.transport.remote_graph import StepOptions
from outboard._src.transport.session import Held
from outboard_protocol.v1.profile_pb2 import ProfileRequest, StepProfile

# A GPU's second run captures a CUDA graph, so it takes a few for the median to be a warm one.
_MIN_WARM_RUNS, _MAX_WARM_RUNS = 3, 9
_ENOUGH_SECONDS = 0.5
_SLOW_SECONDS = 2.0  # Beside a step this slow a capture is nothing, so one run will do.


class _Sample(NamedTuple):
    profile: StepProfile
    round_trip: float
    received_bytes: int

    @property
    def totals(self) -> Mapping[StepProfile.Phase, float]:
        return defaultdict(float, {total.phase: total.seconds for total in self.profile.totals})

    @property
    def split(self) -> Split:
        totals = self.totals
        server = sum(totals.values())
        queue, device = totals[StepProfile.PHASE_QUEUE], totals[StepProfile.PHASE_DEVICE]
        return Split(max(0.0, self.round_trip - server), queue, server - queue - device, device)

    @property
    def compile_seconds(self) -> float:
        return self.totals[StepProfile.PHASE_LOWERING] + self.totals[StepProfile.PHASE_COMPILING]


def measure(name: str, traces: TraceCache, call: Call, options: StepOptions) -> Profile:
    is_traced, start = traces.find(call.key) is not None, time.perf_counter()
    traces.get(call.key)
    trace_seconds = 0.0 if is_traced else time.perf_counter() - start

    first = _sample(traces, call, options)
    warm = [_sample(traces, call, options)]
    while not _is_enough(warm):
        warm.append(_sample(traces, call, options))
    median = sorted(warm, key=lambda sample: sample.round_trip)[len(warm) // 2]
    return Profile(
        name=name,
        device=median.profile.device,
        seconds=median.split,
        trace_seconds=trace_seconds,
        compile_seconds=max(0.0, first.compile_seconds - median.compile_seconds),
        stretches=median.profile.stretches,
        sent_bytes=sum(feed.nbytes for feed in call.inputs if isinstance(feed, np.ndarray)),
        received_bytes=median.received_bytes,
        peak_bytes=median.profile.peak_bytes,
        host_gather_bytes=median.profile.host_gather_bytes,
        _timed=_sample(traces, call, options, by_operator=True).profile,
    )


def _is_enough(samples: list[_Sample]) -> bool:
    seconds = [sample.round_trip for sample in samples]
    if len(samples) < _MIN_WARM_RUNS:
        return min(seconds) > _SLOW_SECONDS
    return len(samples) >= _MAX_WARM_RUNS or sum(seconds) > _ENOUGH_SECONDS


def _sample(
    traces: TraceCache, call: Call, options: StepOptions, by_operator: bool = False
) -> _Sample:
    request = ProfileRequest(by_operator=by_operator, drop_outputs=Held in map(type, call.inputs))

    def run(traced: Traced) -> _Sample:
        inputs, start = call.inputs + traced.captured, time.perf_counter()
        *outputs, record = traced.graph.run(inputs, options._replace(profile=request))
        round_trip = time.perf_counter() - start
        received_bytes = sum(output.nbytes for output in outputs)
        return _Sample(StepProfile.FromString(record.tobytes()), round_trip, received_bytes)

    return traces.using(call.key, run)
