"""Counts the trips of a loop with a condition, for a gradient or a stack that needs the number."""

from outboard_kernels.backend import GuardFailed
from outboard_kernels.cpu.executable import CpuExecutable
from outboard_kernels.dtypes import INT64
from outboard_protocol.errors import LimitError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths.offsets import distance, is_static
from outboard_server.compiler.metering import Meter
from outboard_server.compiler.operators.onnx.stepping import MAX_STEPS
from outboard_server.compiler.primitives import Value
from outboard_server.compiler.simplify import build_program

# Like any folding, that of a count is for small work only.
_FOLDED_TRIPS, _FOLDED_BYTES = 10_000, 1 << 14


def folded_count(loop: p.Loop, condition: Value, meter: Meter) -> int | None:
    """Count the trips on the host, if the condition depends only on constants, like `i < 80`."""
    going, trips = _counter(loop, condition, _FOLDED_TRIPS)
    (count,) = loop.repeat_unchecked(going, [trips])
    if any(operand.known is None for operand in count.operands[0].operands):
        return None
    executable = CpuExecutable(build_program([], [count], False, meter)[0])
    if executable.peak_bytes > _FOLDED_BYTES:
        return None
    try:
        _, (total,) = executable.run([], [], meter.yield_point)
    except GuardFailed:
        return None  # The run reports the failure.
    return int(total) if total <= _FOLDED_TRIPS else None


def solved_count(loop: p.Loop, condition: Value) -> int | None:
    """Work the trips out, if a counter runs up or down to a bound that may be a length."""
    enters, goes_on = loop.initial[condition], loop.updates[condition]
    if not is_static(enters) or (more := _further_trips(loop, goes_on)) is None:
        return None
    trips = 1 + more if enters.read_numbers()[0] else 0
    return trips if trips <= MAX_STEPS else None


def _further_trips(loop: p.Loop, goes_on: Value) -> int | None:
    """Return for how many trips a comparison, which is made after each, holds at first."""
    while goes_on.primitive in p.ALIASES or goes_on.primitive == "reshape":
        (goes_on,) = goes_on.operands
    if goes_on.primitive == "bitwise_and":
        first, second = (_further_trips(loop, x) for x in goes_on.operands)
        return None if first is None or second is None else min(first, second)
    if goes_on.primitive not in ("less", "less_equal"):
        return None
    low, high = (_progression(loop, x) for x in goes_on.operands)
    if low is None or high is None or (closing := low[1] - high[1]) <= 0:
        return None
    gap = high[0] - low[0] + (goes_on.primitive == "less_equal")
    return max(0, -(-gap // closing))


def _progression(loop: p.Loop, x: Value) -> tuple[int, int] | None:
    """Return an integer's value on the first trip and its step, if it has a fixed one."""
    if x.dtype != INT64:
        return None
    if is_static(x):
        return x.read_numbers()[0], 0
    for part, initial in loop.initial.items():
        if part.dtype == INT64 and part.size == 1 and is_static(initial) and part in loop.updates:
            offset, step = distance(part, x), distance(part, loop.updates[part])
            if offset is not None and step is not None:
                return initial.read_numbers()[0] + offset, step
    return None


def read_count(loop: p.Loop, condition: Value) -> int:
    """Run as much of the loop as its condition and its checks need, and return its trips."""
    going, trips = _counter(loop, condition, MAX_STEPS)
    (count,) = loop.repeat(going, [trips])
    if (total := int(count.read())) > MAX_STEPS:
        raise LimitError(
            f"may make {MAX_STEPS:,} trips if it collects rows or the run has a gradient"
        )
    return total


def _counter(loop: p.Loop, condition: Value, limit: int) -> tuple[Value, Value]:
    """Add a count to the loop's state, and a condition that ends the loop one trip past a limit."""
    going, trips = loop.carry(loop.initial[condition]), loop.carry(p.constant(0, INT64))
    loop.updates |= {going: loop.updates[condition] & (trips < limit), trips: trips + 1}
    return going, trips
