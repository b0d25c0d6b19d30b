"""Shuffled epochs, whose order is computed for each batch and never stored."""

import math

import numpy as np

from outboard_kernels.dtypes import INT64, INTEGERS, UINT64
from outboard_protocol.errors import InvalidArgumentError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value

# These odd constants are SplitMix64's.
_INCREMENT, _FIRST_FACTOR, _SECOND_FACTOR = (
    0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB,
)  # fmt: skip
# A round mixes in as many random bits as the grid's width has, so a small grid needs more rounds.
_MIN_ROUNDS, _MIN_BITS = 8, 48


@operator("outboard", "NextBatch")
def next_batch(
    epoch: Value, taken: Value, seed: Value, *data: Value, size: int, drop_last: bool = False
) -> list[Value]:
    """The epoch and the rows taken in it after one more batch, and that batch of each input.

    Each epoch has its own order of the rows. A batch goes on into the next epoch, unless
    `drop_last` ends each epoch after its last full batch.
    """
    if not data or not all(x.ndim and x.shape[0] == data[0].shape[0] for x in data):
        raise ShapeError(f"needs tensors with equally many rows, not {', '.join(map(str, data))}")
    count = int(data[0].shape[0])
    if not 0 < size <= count:
        raise InvalidArgumentError(f"a batch must have from 1 to all {count} rows, not {size}")
    for part in (epoch, taken):
        p.require_dtype(part, INTEGERS, "an integer position")
    p.require_dtype(seed, INTEGERS, "an integer seed")
    span = count - count % size if drop_last else count
    epoch, taken = epoch.reshape().astype(INT64), taken.reshape().astype(INT64)
    places, end = taken + p.iota(size), taken + size
    keys = _mixed(_mixed(seed.reshape().astype(UINT64)) + (epoch + places // span).astype(UINT64))
    rows = _permuted((places % span).astype(UINT64), count, keys).astype(INT64)
    return [epoch + end // span, end % span, *(p.gather(x, rows, 0) for x in data)]


def _permuted(places: Value, count: int, keys: Value) -> Value:
    """Return the number at each place of the permutation of range(count) that its key chooses.

    This is a Feistel network on a nearly square grid whose last line may be short. A round rotates
    each column, or each line, by a hash of its number. That permutes exactly `count` cells, so it
    needs no cycle walking, whose loop would depend on the data.
    """
    width = math.isqrt(count - 1) + 1
    full_lines, rest = divmod(count, width)
    rounds = max(_MIN_ROUNDS, math.ceil(_MIN_BITS / math.log2(max(2, width))))
    line, column = places // width, places % width
    for number in range(0, rounds, 2):
        height = (column < rest).astype(UINT64) + full_lines
        line = (line + _hash(keys, number, column)) % height
        length = p.where(line < full_lines, _word(width), _word(rest))
        column = (column + _hash(keys, number + 1, line)) % length
    return line * width + column


def _hash(keys: Value, round_number: int, x: Value) -> Value:
    """Return 48 random bits, to which a coordinate can be added without overflow."""
    return p.right_shift(_mixed(keys + _word(round_number * _INCREMENT) + x), 16)


def _mixed(x: Value) -> Value:
    x = (x ^ p.right_shift(x, 30)) * _word(_FIRST_FACTOR)
    return (x ^ p.right_shift(x, 27)) * _word(_SECOND_FACTOR)


def _word(number: int) -> Value:
    return p.constant(np.uint64(number % 2**64), UINT64)
