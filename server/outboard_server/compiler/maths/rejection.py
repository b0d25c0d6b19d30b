"""Samplers that reject candidates, for a fixed number of rounds so that nothing is read back.

An element that every round rejects gets the middle of its distribution. The numbers of rounds keep
the probability of that below 1e-9. Acceptance is a step function of a parameter, so differentiating
the accepted candidate would be biased: such gradients are stopped.
"""

import math
from collections.abc import Sequence

import numpy as np

from outboard_kernels.dtypes import FLOAT64, computed_in
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths.distributions import (
    nonnegative_parameter,
    normal,
    part_of,
    positive_parameter,
    random_words,
    uniform,
)
from outboard_server.compiler.primitives import Operand, Value

_GAMMA_ROUNDS = 7  # A round rejects at most 4.9%, at k = 1.
_POISSON_ROUNDS = 15  # A round rejects at most 24.8%, at lam = 10.
_LARGE_RATE = 10
_LARGEST_SMALL_COUNT = 36  # A rate below 10 exceeds this with a probability under 5e-11.


def gamma(draw: Value, shape: Sequence[int], k: Operand, scale: Operand, dtype: np.dtype) -> Value:
    wide = computed_in(dtype)
    k = p.stop_gradient(nonnegative_parameter(k, "k", wide))
    core, log_u = _gamma_factors(draw, shape, k)
    standard = p.where(k > 0, core * p.exp(log_u / k), 0)
    return (standard * nonnegative_parameter(scale, "the scale", wide)).astype(dtype)


def beta(draw: Value, shape: Sequence[int], a: Operand, b: Operand, dtype: np.dtype) -> Value:
    """Return x / (x + y) for two gamma numbers, from log(x / y), since both may underflow."""
    a = p.stop_gradient(positive_parameter(a, "a", computed_in(dtype)))
    b = p.stop_gradient(positive_parameter(b, "b", computed_in(dtype)))
    core_x, log_u = _gamma_factors(part_of(draw, 1), shape, a)
    core_y, log_v = _gamma_factors(part_of(draw, 2), shape, b)
    least = p.minimum(a, b)  # Unscaled, log_u / a and log_v / b could both be infinite.
    log_powers = (log_u * (least / a) - log_v * (least / b)) / least
    return p.sigmoid(p.log(core_x / core_y) + log_powers).astype(dtype)


def _gamma_factors(draw: Value, shape: Sequence[int], k: Value) -> tuple[Value, Value]:
    """Return `core` and `log(u)`, where `core * u ** (1 / k)` is gamma (Marsaglia, Tsang 2000)."""
    d = p.where(k < 1, k + 1, k) - 1 / 3
    c = 1 / (3 * p.sqrt(d))
    accepted = p.full(shape, 0, k.dtype)
    for number in range(1, _GAMMA_ROUNDS + 1):
        x = normal(part_of(draw, 2 * number), shape, k.dtype)
        t = c * x
        excess = t * (3 + t * (3 + t))  # This is (1 + t) ** 3 - 1, but accurate for a large k.
        # For t < -1 this is NaN, which rejects.
        bound = 0.5 * x * x + d * (3 * p.log1p(t) - excess)
        height = uniform(part_of(draw, 2 * number + 1), shape, k.dtype)
        accepted = p.where(p.log(height) <= bound, t, accepted)
    root = 1 + accepted
    return d * root * root * root, p.where(k < 1, p.log(uniform(draw, shape, k.dtype)), 0)


def poisson(draw: Value, shape: Sequence[int], lam: Operand, dtype: np.dtype) -> Value:
    lam = p.stop_gradient(nonnegative_parameter(lam, "lam", FLOAT64))
    small, large = _poisson_by_inversion(draw, shape, lam), _poisson_by_rejection(draw, shape, lam)
    return p.where(lam < _LARGE_RATE, small, large).astype(dtype)


def _poisson_by_inversion(draw: Value, shape: Sequence[int], lam: Value) -> Value:
    remaining, mass = uniform(draw, shape, FLOAT64), p.exp(-lam)
    count = p.full(shape, 0, FLOAT64)
    for k in range(1, _LARGEST_SMALL_COUNT + 1):
        remaining -= mass
        count += remaining > 0
        mass *= lam / k
    return count


def _poisson_by_rejection(draw: Value, shape: Sequence[int], lam: Value) -> Value:
    """Apply Hörmann's transformed rejection (1993), whose constants hold from a rate of 10."""
    b = 0.931 + 2.53 * p.sqrt(lam)
    a = 0.02483 * b - 0.059
    area = 1.1239 + 1.1328 / (b - 3.4)
    count = p.floor(lam)
    for number in range(1, _POISSON_ROUNDS + 1):
        words = random_words(part_of(draw, number), shape)
        u = (p.right_shift(words, 32).astype(FLOAT64) + 0.5) * 2.0**-32 - 0.5
        v = ((words & (2**32 - 1)).astype(FLOAT64) + 0.5) * 2.0**-32
        margin = 0.5 - abs(u)
        k = p.floor((2 * a / margin + b) * u + lam + 0.43)
        is_below = v * area <= _poisson_mass(k, lam) * (a / (margin * margin) + b)
        count = p.where((k >= 0) & is_below, k, count)
    return count


def _poisson_mass(k: Value, lam: Value) -> Value:
    """Return P(k) by Stirling's series for (k + 2)!, so that no terms as large as `lam` cancel."""
    n = k + 3
    gap, r = n - lam, 1 / n
    series = r * (1 / 12 - r * r * (1 / 360 - r * r / 1260))
    exponent = gap - k * p.log1p(gap / lam) - series
    return p.exp(exponent) * (1 - r) * (1 - 2 * r) * p.sqrt(r / (2 * math.pi))
