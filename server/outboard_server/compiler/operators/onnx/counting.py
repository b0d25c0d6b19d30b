"""Counts the trips of a loop with a condition, for a gradient or a stack that needs the number."""

from outboard_kernels.backend import GuardFailed
from outboard_kernels.cpu.executable import CpuExecutable
from outboard_kernels.dtypes import INT64
from outboard_protocol.errors import LimitError
from outboard_server.compiler import primitives as p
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
