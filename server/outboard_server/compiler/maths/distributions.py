"""Random numbers as pure functions of a draw, so that they are the same on every device."""

import math
from collections.abc import Sequence

import numpy as np

from outboard_kernels import dtypes
from outboard_kernels.dtypes import FLOAT32, FLOAT64, INT64, UINT64, computed_in
from outboard_protocol.errors import DtypeError, InvalidArgumentError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths.indexing import take_along_axis
from outboard_server.compiler.primitives import Operand, Value

_DIGITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}


def part_of(draw: Value, number: int) -> Value:
    """Derive another draw for each number from 1 to 255. A part can have parts of its own."""
    return draw * p.constant([1, 1, 1, 256], UINT64) + p.constant([0, 0, 0, number], UINT64)


def random_words(draw: Value, shape: Sequence[int]) -> Value:
    spec = p.checked_spec(UINT64, shape)
    return p.reshape(p.random_bits(draw, spec.size), spec.shape)


def float_dtype(dtype: np.dtype) -> np.dtype:
    if dtype not in dtypes.FLOATS:
        raise DtypeError(f"the dtype must be a float, not {dtype}")
    return dtype


def finite_parameter(x: Operand, name: str, dtype: np.dtype) -> Value:
    x = p.as_value(x).astype(dtype)
    return p.guard(x, abs(x) < math.inf, f"{name} must be finite in {dtype}, not {{}}")


def nonnegative_parameter(x: Operand, name: str, dtype: np.dtype) -> Value:
    x = finite_parameter(x, name, dtype)
    return p.guard(x, x >= 0, f"{name} must be 0 or more, not {{}}")


def positive_parameter(x: Operand, name: str, dtype: np.dtype) -> Value:
    x = finite_parameter(x, name, dtype)
    return p.guard(x, x > 0, f"{name} must be above 0, not {{}}")


def probability_parameter(x: Operand, name: str) -> Value:
    x = p.as_value(x)
    return p.guard(x, (x >= 0) & (x <= 1), f"{name} must be in [0, 1], not {{}}")


def uniform(draw: Value, shape: Sequence[int], dtype: np.dtype = FLOAT32) -> Value:
    """Return numbers in (0, 1], on the finest even grid that the dtype holds exactly."""
    digits = _DIGITS[dtype.name]
    steps = p.right_shift(random_words(draw, shape), 64 - digits) + 1
    return (steps.astype(computed_in(dtype)) * 2.0**-digits).astype(dtype)


def uniform_between(
    draw: Value, shape: Sequence[int], low: Operand, high: Operand, dtype: np.dtype
) -> Value:
    wide = computed_in(float_dtype(dtype))
    low, high = finite_parameter(low, "low", wide), finite_parameter(high, "high", wide)
    width = nonnegative_parameter(high - low, "high - low", wide)
    result = low + width * uniform(draw, shape, dtype).astype(wide)
    # Rounding may overshoot. Taking that back as a constant leaves the gradient as it is.
    return (result - p.stop_gradient(p.relu(result - high))).astype(dtype)


def normal(draw: Value, shape: Sequence[int], dtype: np.dtype = FLOAT32) -> Value:
    """Return standard normal numbers, by the Box-Muller transform of one word for each."""
    words = random_words(draw, shape)
    if dtype == FLOAT64:
        height, turn = uniform(part_of(draw, 1), shape, FLOAT64), words.astype(FLOAT64) * 2.0**-64
    else:  # The radius gets 40 bits, so that the tails reach 7.4.
        height = (p.right_shift(words, 24) + 1).astype(FLOAT32) * 2.0**-40
        turn = (words & (2**24 - 1)).astype(FLOAT32) * 2.0**-24
    return (p.sqrt(-2 * p.log(height)) * p.cos(2 * math.pi * turn)).astype(dtype)


def normal_around(
    draw: Value, shape: Sequence[int], mean: Operand, std: Operand, dtype: np.dtype
) -> Value:
    wide = computed_in(float_dtype(dtype))
    mean, std = finite_parameter(mean, "the mean", wide), nonnegative_parameter(std, "std", wide)
    return (mean + std * normal(draw, shape, wide)).astype(dtype)


def bernoulli(draw: Value, shape: Sequence[int], probability: Operand) -> Value:
    """Return bools that are true where a float64 `uniform` would be at most the probability.

    The comparison counts steps of that grid, which spares each element the arithmetic in float64.
    """
    digits = _DIGITS[FLOAT64.name]
    probability = probability_parameter(probability, "a probability").astype(FLOAT64)
    steps = (probability * 2.0**digits).astype(UINT64)
    return p.right_shift(random_words(draw, shape), 64 - digits) < steps


def integers(
    draw: Value,
    shape: Sequence[int],
    low: Operand,
    high: Operand,
    dtype: np.dtype,
    endpoint: bool = False,
) -> Value:
    """Return uniform integers from `low` up to `high`, which is included with `endpoint`."""
    low, high = p.strong(low), p.strong(high)
    for bound in (low, high):
        p.require_dtype(bound, dtypes.INTEGERS, "integer bounds")
    is_ordered = low <= high if endpoint else low < high
    high = p.broadcast_to(high, is_ordered.shape)
    high = p.guard(high, is_ordered, "there is no integer from low up to a high of {}")
    last = high if endpoint else high - 1
    lowest, highest = (p.constant(end(dtype), dtype) for end in (dtypes.lowest, dtypes.highest))
    low = p.guard(low, low >= lowest, f"{dtype} cannot hold {{}}").astype(UINT64)
    last = p.guard(last, last <= highest, f"{dtype} cannot hold {{}}").astype(UINT64)
    span = last - low + 1  # Here 0 stands for 2**64.
    words = random_words(draw, shape)
    # The remainder favours some results, by at most span / 2**64.
    return (low + p.where(p.equal(span, 0), words, words % span)).astype(dtype)


def permutation(draw: Value, length: int, dtype: np.dtype) -> Value:
    """Return the order that sorts random words. Two tie with probability length**2 / 2**65."""
    largest = 2 ** _DIGITS[dtype.name] if dtype in dtypes.FLOATS else dtypes.highest(dtype)
    if length - 1 > largest:
        raise InvalidArgumentError(
            f"a permutation of {length:,} is too long for {dtype}, which counts to {largest:,}"
        )
    return p.argsort(random_words(draw, (length,)), 0).astype(dtype)


def categorical(draw: Value, logits: Value, count: int) -> Value:
    """Sample `count` int64 classes from each row of logits, by bisecting its running sum."""
    rows, classes = logits.shape
    wide = logits.astype(FLOAT64)
    peak = finite_parameter(wide.max(1, keepdims=True), "a row's largest logit", FLOAT64)
    sums = p.cumsum(p.exp(wide - peak), 1)
    targets = uniform(draw, (rows, count), FLOAT64) * p.slice_along(sums, 1, -1, None)
    chosen = p.full(targets.shape, 0, INT64)
    for bit in reversed(range((classes - 1).bit_length())):
        candidate = p.minimum(chosen + 2**bit, classes - 1)
        chosen = p.where(take_along_axis(sums, candidate - 1, 1) < targets, candidate, chosen)
    return chosen


def dropout_parameters(ratio: Operand) -> tuple[Value, Value]:
    """Return the checked ratio, and the float64 factor by which dropout scales what it keeps."""
    ratio = p.stop_gradient(probability_parameter(ratio, "the dropout rate"))
    return ratio, p.where(ratio < 1, 1 / (1 - ratio.astype(FLOAT64)), 0)


def dropout(draw: Value, x: Value, ratio: Operand) -> tuple[Value, Value]:
    """Zero elements with probability `ratio` and scale up the rest. Also return which stayed."""
    ratio, gain = dropout_parameters(ratio)
    kept = uniform(draw, x.shape) > ratio
    scale = gain.astype(p.widened(x).dtype)
    return p.where(kept, p.widened(x) * scale, 0).astype(p.floating(x).dtype), kept
