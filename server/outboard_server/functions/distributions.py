"""Random numbers as pure functions of a draw, so that every device gives the same stream."""

import math
from collections.abc import Sequence

import numpy as np

from outboard_kernels.dtypes import FLOAT32, FLOAT64, UINT64
from outboard_server import primitives as p
from outboard_server.primitives import Operand, Value


def part_of(draw: Value, number: int) -> Value:
    """Another draw for each number from 1 on, for a sampler that needs several."""
    return draw + p.constant([0, 0, 0, number], UINT64)


def random_words(draw: Value, shape: Sequence[int]) -> Value:
    spec = p.checked_spec(UINT64, shape)
    return p.reshape(p.random_bits(draw, spec.size), spec.shape)


def uniform(draw: Value, shape: Sequence[int], dtype: np.dtype = FLOAT32) -> Value:
    """In (0, 1], on the finest even grid that the dtype holds exactly."""
    digits = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}[dtype.name]
    steps = p.right_shift(random_words(draw, shape), 64 - digits) + 1
    return (steps.astype(FLOAT64 if dtype == FLOAT64 else FLOAT32) * 2.0**-digits).astype(dtype)


def normal(draw: Value, shape: Sequence[int], dtype: np.dtype = FLOAT32) -> Value:
    """Standard normal numbers, by the Box-Muller transform."""
    wide = FLOAT64 if dtype == FLOAT64 else FLOAT32
    both = uniform(draw, (2, math.prod(p.checked_spec(wide, shape).shape)), wide)
    radius, turn = p.split(both, [1, 1], 0)
    result = p.sqrt(-2 * p.log(radius)) * p.cos(2 * math.pi * turn)
    return p.reshape(result, shape).astype(dtype)


def bernoulli(draw: Value, shape: Sequence[int], probability: Operand) -> Value:
    """Bools that are true with this probability."""
    return uniform(draw, shape, FLOAT64) <= probability


def integers(draw: Value, shape: Sequence[int], low: Value, span: Value) -> Value:
    """In [low, low + span), in the dtype of `low`. A uint64 `span` of 0 stands for 2**64."""
    words = random_words(draw, shape)
    # The remainder favours some results, by at most span / 2**64.
    offsets = p.where(p.equal(span, 0), words, words % span)
    return (low.astype(UINT64) + offsets).astype(low.dtype)


def dropout(draw: Value, x: Value, ratio: Operand) -> tuple[Value, Value]:
    """Zeroes elements with probability `ratio` and scales up the rest. Also gives which stayed."""
    ratio = p.as_value(ratio)
    ratio = p.guard(ratio, (ratio >= 0) & (ratio <= 1), "a dropout ratio of {} is not in [0, 1]")
    kept = uniform(draw, x.shape) > ratio
    scale = p.where(ratio < 1, 1 / (1 - ratio.astype(FLOAT64)), 0).astype(p.widened(x).dtype)
    return p.where(kept, p.widened(x) * scale, 0).astype(p.floating(x).dtype), kept
