"""A profile's timeline in Chrome's Trace Event Format, which Perfetto opens."""

import enum
from collections.abc import Iterator
from typing import Any

from outboard_protocol.v1.profile_pb2 import StepProfile

Event = dict[str, Any]

_MAX_NAMED_OPERATORS = 4  # A fused kernel's title names this many, and its arguments name all.


class _Track(enum.IntEnum):
    STEP = 1
    KERNELS = 2


def trace(name: str, timed: StepProfile, wire_seconds: float) -> dict[str, Any]:
    """Return the trace. The machines share no clock, so each end gets half of the wire's time."""
    arrival = wire_seconds / 2
    departure = arrival + sum(total.seconds for total in timed.totals)
    end = max(departure, arrival + timed.spans[-1].end)  # The sum may have been rounded down.
    events = [
        _event("M", "process_name", _Track.STEP, name=f"{name} on {timed.device}"),
        *(_event("M", "thread_name", track, name=track.name.lower()) for track in _Track),
        _slice("wire", _Track.STEP, 0, arrival),
        *_phases(timed, arrival, end),
        _slice("wire", _Track.STEP, end, end + arrival),
        *_kernels(timed, arrival),
    ]
    return {"traceEvents": events, "displayTimeUnit": "ns"}


def _phases(timed: StepProfile, arrival: float, end: float) -> Iterator[Event]:
    for span in timed.spans:
        name = StepProfile.Phase.Name(span.phase).removeprefix("PHASE_").lower()
        yield _slice(name, _Track.STEP, arrival + span.start, arrival + span.end)
    if timed.is_cut_short:
        yield _slice("not recorded", _Track.STEP, arrival + timed.spans[-1].end, end)


def _kernels(timed: StepProfile, arrival: float) -> Iterator[Event]:
    for kernel in timed.kernels:
        operators = [timed.operators[number] for number in kernel.operators]
        names = [operator.name for operator in operators]
        if len(names) > _MAX_NAMED_OPERATORS:
            names[_MAX_NAMED_OPERATORS:] = [f"{len(names) - _MAX_NAMED_OPERATORS} more"]
        event = _slice(
            " + ".join(names),
            _Track.KERNELS,
            arrival + kernel.start,
            arrival + kernel.end,
            kind=kernel.kind,
            operators=[" at ".join(filter(None, (o.name, o.source))) for o in operators],
            written_bytes=kernel.written_bytes,
        )
        yield event
        yield _event("C", "temporaries", _Track.KERNELS, event["ts"], bytes=kernel.live_bytes)


def _slice(title: str, track: _Track, start: float, end: float, /, **args: Any) -> Event:
    ts = _microseconds(start)
    return _event("X", title, track, ts, **args) | {"dur": _microseconds(end) - ts}


def _event(kind: str, title: str, track: _Track, ts: float = 0, /, **args: Any) -> Event:
    return {"ph": kind, "name": title, "pid": 1, "tid": int(track), "ts": ts, "args": args}


def _microseconds(seconds: float) -> float:
    """Round to eighths, which floats hold exactly, so that neighbouring slices never overlap."""
    return round(seconds * 8e6) / 8
