"""Counter-based randomness. A draw is a uint64[4]: a Philox key and a counter of two words."""

from outboard_kernels.dtypes import UINT64
from outboard_server.compiler.primitives.value import (
    Value,
    checked_spec,
    constant,
    current_trace,
    emit,
)

_SPREAD = 0x9E3779B97F4A7C15  # Multiplying by this odd number scatters keys, and merges none.


def next_draw() -> Value:
    """Advance the random stream of the current operator, which must be declared `random`."""
    return current_trace.get().next_draw()


def draw_of_example(draw: Value, index: Value) -> Value:
    """Give each of `vmap`'s examples the draw under a key of its own."""
    numbered = draw + (index + 1).astype(UINT64) * constant([0, 2**32, 0, 0], UINT64)
    return numbered * constant([1, _SPREAD, 1, 1], UINT64)


def random_bits(draw: Value, count: int) -> Value:
    """Return random words that depend only on the draw, and are the same on every device."""
    return emit("random_bits", (draw,), checked_spec(UINT64, (count,)), count=count)
