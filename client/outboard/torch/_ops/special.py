"""Special functions. Each is computed in float64, by a formula that is about that accurate."""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import torch

from outboard.torch._ops.lowering import Number, Tensor, aten, cast, lowers, prims

_Formula = Callable[..., Tensor]

_SHIFT = 10  # A recurrence moves an argument up by this, to where an asymptotic series is accurate.
_BERNOULLI = {
    2: Fraction(1, 6), 4: Fraction(-1, 30), 6: Fraction(1, 42), 8: Fraction(-1, 30),
    10: Fraction(5, 66), 12: Fraction(-691, 2730), 14: Fraction(7, 6), 16: Fraction(-3617, 510),
}  # fmt: skip


def special(*operators: Any) -> Callable[[_Formula], _Formula]:
    """Register a formula. It gets its operands in float64."""

    def register(formula: _Formula) -> _Formula:
        def lower(*args: Any) -> Tensor:
            is_operand = torch.Tensor | Number
            return formula(
                *(cast(x, torch.float64) if isinstance(x, is_operand) else x for x in args)
            )

        lowers(*operators, numbers=True)(lower)
        return formula

    return register


def _polynomial(x: Any, coefficients: Sequence[float | Fraction]) -> Any:
    """Return the sum of `coefficients[k] * x ** k`."""
    return functools.reduce(lambda sum, c: sum * x + float(c), reversed(coefficients), 0.0)


def _is_pole(x: Tensor) -> Tensor:
    return (x <= 0) & (x == x.floor())


def _stirling_tail(x: Any) -> Any:
    return _polynomial(1 / (x * x), [b / (n * (n - 1)) for n, b in _BERNOULLI.items()]) / x


@special(aten.lgamma, prims.lgamma)
def log_gamma(x: Tensor) -> Tensor:
    positive = torch.where(x < 0, 1 - x, x)
    # Each term is a difference from its value at the nearer root, so none cancels there.
    root = (positive > 1.5).double() + 1
    step, start = positive - root, root + _SHIFT
    result = (start - 0.5) * (step / start).log1p() + step * ((start + step).log() - 1)
    result = result + (_stirling_tail(start + step) - _stirling_tail(start))
    result = result - sum((step / (root + k)).log1p() for k in range(1, _SHIFT))
    result = result - torch.where(positive < 0.5, positive.log(), (step / root).log1p())
    reflected = math.log(math.pi) - (math.pi * (x - x.round())).sin().abs().log() - result
    return torch.where(x < 0, reflected, result).masked_fill(x.isinf(), math.inf)


@special(aten.digamma, prims.digamma)
def digamma(x: Tensor) -> Tensor:
    positive = torch.where(x < 0, 1 - x, x)
    far = positive + _SHIFT
    tail = _polynomial(far**-2, [0, *(b / n for n, b in _BERNOULLI.items())])
    result = far.log() - 0.5 / far - tail - sum(1 / (positive + k) for k in range(1, _SHIFT))
    result = result - 1 / positive
    reflected = result - math.pi / (math.pi * (x - x.round())).tan()
    return torch.where(x < 0, reflected.masked_fill(_is_pole(x), math.nan), result)


def _power_sum(s: Tensor, q: Tensor) -> Tensor:
    """Return the sum of `(q + k) ** -s` over all k from 0, for `q > 0`, by Euler and Maclaurin."""
    far = q + _SHIFT
    power = far**-s
    total = far ** (1 - s) / (s - 1) + power / 2
    derivative = power * s / far
    for n, bernoulli in _BERNOULLI.items():
        total = total + float(bernoulli / math.factorial(n)) * derivative
        derivative = derivative * ((s + (n - 1)) / far) * ((s + n) / far)
    return sum(((q + k) ** -s for k in reversed(range(_SHIFT))), total)


@special(aten.special_zeta, prims.zeta)
def zeta(s: Tensor, q: Tensor) -> Tensor:
    # For a negative q, the terms with a negative base are a difference of two more such sums.
    first_positive = torch.where(q < 0, q - q.floor(), q)
    negative = (-1) ** s * (_power_sum(s, q.ceil() - q) - _power_sum(s, 1 - q))
    result = _power_sum(s, first_positive) + torch.where(q < 0, negative, 0)
    result = result.masked_fill(_is_pole(q), math.inf).masked_fill(s < 1, math.nan)
    return result.masked_fill(s == 1, math.inf)


@special(aten.polygamma)
def polygamma(n: int, x: Tensor) -> Tensor:
    if n == 0:
        return digamma(x)
    factor = cast(n + 1, x.dtype).lgamma().exp().round()  # This is n!, or infinity if that is huge.
    return (factor if n % 2 else -factor) * zeta(cast(n + 1, x.dtype), x)


def _scaled_tail(x: Tensor) -> Tensor:
    """Return `exp(x * x) * erfc(x)` for `x >= 0`.

    That is an integral of `exp(-t * t) / (x * x + t * t)`. The midpoint rule with a step of 1/2
    misses only the share of the integrand's poles, which is known (Matta and Reichel, 1971).
    """
    squares = [(k / 2 + 0.25) ** 2 for k in reversed(range(13))]
    rule = sum(math.exp(-square) / math.pi / (x + square / x) for square in squares)
    poles = 2 * (x * x).exp() / (1 + (4 * math.pi * x).exp())
    return rule + torch.where(x < 2 * math.pi, poles, 0)


@special(aten.special_erfcx, prims.erfcx)
def scaled_erfc(x: Tensor) -> Tensor:
    tail = _scaled_tail(x.abs())
    return torch.where(x < 0, 2 * (x * x).exp() - tail, tail)


@special(aten.erfc, prims.erfc)
def erfc(x: Tensor) -> Tensor:
    return torch.where(x < 0.5, 1 - x.erf(), _scaled_tail(x) * (-x * x).exp())


def _inverse_erf(y: Tensor, rest: Tensor) -> Tensor:
    """Return where `erf` is `y`. `rest` is `1 - abs(y)`, of which the caller knows more digits."""
    size, log_rest = y.abs(), rest.log()
    # Winitzki's approximation has about three digits, and each of Newton's steps doubles them.
    logarithm = (log_rest + size.log1p()) / 0.147
    middle = (2 / math.pi + logarithm * 0.147**2 / 2) / 0.147
    x = ((middle * middle - logarithm).sqrt() - middle).relu().sqrt()
    for _ in range(3):
        tail = _scaled_tail(x)
        inner, outer = (size - x.erf()) * (x * x).exp(), (tail.log() - x * x - log_rest) * tail
        x = x + math.sqrt(math.pi) / 2 * torch.where(size < 0.5, inner, outer)
    return x.masked_fill(rest == 0, math.inf).masked_fill(rest < 0, math.nan) * y.sign()


@special(aten.erfinv, prims.erf_inv)
def inverse_erf(y: Tensor) -> Tensor:
    return _inverse_erf(y, 1 - y.abs())


@special(aten.special_ndtri, prims.ndtri)
def normal_quantile(p: Tensor) -> Tensor:
    return math.sqrt(2) * _inverse_erf(2 * p - 1, 2 * p.minimum(1 - p))


def _scaled_bessel(order: int, x: Tensor) -> Tensor:
    """Return `exp(-abs(x))` times the modified Bessel function of the first kind."""
    size = x.abs()
    series = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(36)]
    near = _polynomial(size * size / 4, series) * (size / 2) ** order * (-size).exp()
    ratios = [((2 * k - 1) ** 2 - 4 * order**2) / (8 * k) for k in range(1, 24)]
    expansion = [math.prod(ratios[:k]) for k in range(len(ratios))]
    far = _polynomial(1 / size, expansion) / (2 * math.pi * size).sqrt()
    return torch.where(size < 20, near, far) * x.sign() ** order


def _bessel(order: int, x: Tensor) -> Tensor:
    return _scaled_bessel(order, x) * x.abs().exp()


special(aten.special_i0e, prims.bessel_i0e)(functools.partial(_scaled_bessel, 0))
special(aten.special_i1e, prims.bessel_i1e)(functools.partial(_scaled_bessel, 1))
special(aten.i0, aten.special_modified_bessel_i0, prims.bessel_i0)(functools.partial(_bessel, 0))
special(aten.special_i1, aten.special_modified_bessel_i1, prims.bessel_i1)(
    functools.partial(_bessel, 1)
)
