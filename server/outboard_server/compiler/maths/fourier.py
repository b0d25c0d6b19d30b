"""Discrete Fourier transforms of any length, in O(n log n), from small matrix products.

They work in float64: in float32, the rounding of a loud frequency drowns the quiet ones.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from outboard_kernels.dtypes import FLOAT64
from outboard_server.compiler import primitives as p
from outboard_server.compiler.primitives import Value

_LARGEST_RADIX = 64  # Up to this length, a transform is one matrix product.


@dataclass(frozen=True)
class Complex:
    real: Value
    imaginary: Value

    def map(self, function: Callable[[Value], Value]) -> "Complex":
        return Complex(function(self.real), function(self.imaginary))

    def conjugate(self) -> "Complex":
        return Complex(self.real, -self.imaginary)

    def resized(self, length: int) -> "Complex":
        """Cut the last axis to `length`, or pad it with zeros."""
        return self.map(lambda part: p.pad(part, [(0, length - part.shape[-1])]))

    def times(self, other: "Complex", product: Callable[..., Value] = p.multiply) -> "Complex":
        return Complex(
            product(self.real, other.real) - product(self.imaginary, other.imaginary),
            product(self.real, other.imaginary) + product(self.imaginary, other.real),
        )


def transform(x: Complex) -> Complex:
    """Return the discrete Fourier transform along the last axis, which cannot be empty."""
    length = x.real.shape[-1]
    if length <= _LARGEST_RADIX:
        return x.times(_twiddles(length, length, length), p.matmul)
    radix = next(n for n in range(_LARGEST_RADIX, 0, -1) if length % n == 0)
    return _by_factors(x, radix) if radix > 1 else _by_convolution(x)


def inverse_transform(x: Complex) -> Complex:
    return transform(x.conjugate()).conjugate().map(lambda part: part / part.shape[-1])


def real_inverse_transform(half: Complex, length: int) -> Value:
    """Return the real signal whose spectrum starts with `half`."""
    frequency = p.iota(length // 2 + 1)
    has_mirror_image = (frequency > 0) & (2 * frequency < length)
    folded = half.resized(frequency.size).map(lambda x: p.where(has_mirror_image, 2 * x, x))
    return inverse_transform(folded.resized(length)).real


def _roots(exponents: Value, order: int) -> Complex:
    """Return `exp(-2j * pi * exponents / order)`, for integers."""
    angles = (exponents % order).astype(FLOAT64) * (-2 * math.pi / order)
    return Complex(p.cos(angles), p.sin(angles))


def _twiddles(rows: int, columns: int, order: int) -> Complex:
    return _roots(p.iota(rows).reshape(rows, 1) * p.iota(columns), order)


def _by_factors(x: Complex, radix: int) -> Complex:
    """Apply Cooley and Tukey's method: transform a matrix's columns, twiddle, then its rows."""
    shape = x.real.shape
    signals, rest = math.prod(shape[:-1]), shape[-1] // radix
    columns = x.map(lambda part: part.reshape(signals, radix, rest).transpose(0, 2, 1))
    twisted = transform(columns).times(_twiddles(rest, radix, shape[-1]))
    rows = transform(twisted.map(lambda part: part.transpose(0, 2, 1)))
    return rows.map(lambda part: p.reshape(part.transpose(0, 2, 1), shape))


def _by_convolution(x: Complex) -> Complex:
    """Apply Bluestein's method, for a length with no small factor: convolve with a chirp."""
    length = x.real.shape[-1]
    padded = 1 << (2 * length - 2).bit_length()
    position = p.iota(padded)
    chirp = _roots(p.minimum(position, padded - position) ** 2, 2 * length)
    spectrum = transform(x.resized(padded).times(chirp)).times(transform(chirp.conjugate()))
    return inverse_transform(spectrum).times(chirp).resized(length)
