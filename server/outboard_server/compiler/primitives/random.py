"""Counter-based randomness. A draw is a uint64[4]: a Philox key, and two words that number it."""

from outboard_kernels.dtypes import UINT64
from outboard_server.compiler.primitives.value import Value, checked_spec, current_trace, emit


def next_draw() -> Value:
    """A fresh draw from the stream of the operator being lowered, which must be `random`."""
    return current_trace.get().next_draw()


def random_bits(draw: Value, count: int) -> Value:
    """Random words that depend only on the draw, and are the same on every device."""
    return emit("random_bits", (draw,), checked_spec(UINT64, (count,)), count=count)
