"""Counter-based randomness. A draw is a uint64[4]: a Philox key and a counter of two words."""

from outboard_kernels.dtypes import UINT64
from outboard_server.compiler.primitives.value import Value, checked_spec, current_trace, emit


def next_draw() -> Value:
    """Advance the random stream of the current operator, which must be declared `random`."""
    return current_trace.get().next_draw()


def random_bits(draw: Value, count: int) -> Value:
    """Return random words that depend only on the draw, and are the same on every device."""
    return emit("random_bits", (draw,), checked_spec(UINT64, (count,)), count=count)
