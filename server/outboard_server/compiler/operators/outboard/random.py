"""The SDK's random numbers.

Only Draw touches a random stream. The samplers are pure functions of a draw, so a backward pass can
repeat one. Without a shape, a sampler makes one number for each of its broadcast parameters.
"""

import numpy as np

from outboard_kernels.dtypes import INT32, INT64, INTEGERS, UINT64
from outboard_kernels.program import Shape
from outboard_protocol.errors import DtypeError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import distributions, rejection
from outboard_server.compiler.operators.arguments import checked_draw, read_int, read_ints
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Operand, RandomStream, Value
from outboard_server.compiler.scope import Scope


@operator("outboard", "Draw", random=True)
def next_draw() -> Value:
    """The next draw of the workspace's random stream or, with a `seed`, of this operator's own."""
    return p.next_draw()


@operator("outboard", "Seed")
def seed(*, value: int, scope: Scope) -> list[Value]:
    """Restarts the workspace's random stream, under a key that no seeded operator has."""
    scope.set_stream(RandomStream(), p.constant([value % 2**64, 1, 0, 0], UINT64))
    return []


def _shape(shape: Value | None, *parameters: Operand) -> Shape:
    values = [p.as_value(parameter) for parameter in parameters]
    if shape is None:
        return p.common_shape(*values)
    extents = read_ints(shape, "the shape")
    for value in values:
        p.broadcast_to(value, extents)  # This refuses a parameter that does not fit.
    return extents


def _float_dtype(dtype: np.dtype | None, *parameters: Operand) -> np.dtype:
    """Choose a dtype from tensors only, so that a scale of `np.sqrt(2 / n)` makes no float64."""
    if dtype is not None:
        return distributions.float_dtype(dtype)
    tensors = [parameter for parameter in parameters if not p.as_value(parameter).weak]
    return p.promote(*tensors, 0.0)[0].dtype


@operator("outboard", "Uniform")
def uniform(
    draw: Value,
    low: Operand,
    high: Operand,
    shape: Value | None = None,
    *,
    dtype: np.dtype | None = None,
) -> Value:
    """Uniform numbers in (low, high]."""
    extents, dtype = _shape(shape, low, high), _float_dtype(dtype, low, high)
    return distributions.uniform_between(checked_draw(draw), extents, low, high, dtype)


@operator("outboard", "Normal")
def normal(
    draw: Value,
    mean: Operand,
    std: Operand,
    shape: Value | None = None,
    *,
    dtype: np.dtype | None = None,
) -> Value:
    """Normal numbers."""
    extents, dtype = _shape(shape, mean, std), _float_dtype(dtype, mean, std)
    return distributions.normal_around(checked_draw(draw), extents, mean, std, dtype)


@operator("outboard", "Gamma")
def gamma(
    draw: Value,
    k: Operand,
    scale: Operand,
    shape: Value | None = None,
    *,
    dtype: np.dtype | None = None,
) -> Value:
    """Gamma numbers of mean `k * scale`. No gradient flows to `k`."""
    extents, dtype = _shape(shape, k, scale), _float_dtype(dtype, k, scale)
    return rejection.gamma(checked_draw(draw), extents, k, scale, dtype)


@operator("outboard", "Beta")
def beta(
    draw: Value,
    a: Operand,
    b: Operand,
    shape: Value | None = None,
    *,
    dtype: np.dtype | None = None,
) -> Value:
    """Beta numbers of mean `a / (a + b)`, with no gradient."""
    return rejection.beta(checked_draw(draw), _shape(shape, a, b), a, b, _float_dtype(dtype, a, b))


@operator("outboard", "Poisson")
def poisson(
    draw: Value, lam: Operand, shape: Value | None = None, *, dtype: np.dtype | None = None
) -> Value:
    """Poisson counts of mean `lam`, as floats, with no gradient."""
    return rejection.poisson(checked_draw(draw), _shape(shape, lam), lam, _float_dtype(dtype, lam))


@operator("outboard", "Bernoulli")
def bernoulli(draw: Value, probability: Operand, shape: Value | None = None) -> Value:
    """Bools that are true with this probability."""
    return distributions.bernoulli(checked_draw(draw), _shape(shape, probability), probability)


@operator("outboard", "Integers")
def integers(
    draw: Value, low: Operand, high: Operand, shape: Value | None = None, *, dtype: np.dtype = INT64
) -> Value:
    """Uniform integers in [low, high)."""
    if dtype not in INTEGERS:
        raise DtypeError(f"the dtype must be an integer, not {dtype}")
    return distributions.integers(checked_draw(draw), _shape(shape, low, high), low, high, dtype)


@operator("outboard", "Permutation")
def permutation(draw: Value, n: Value, *, dtype: np.dtype = INT32) -> Value:
    """0 to n - 1 in a random order."""
    return distributions.permutation(checked_draw(draw), read_int(n, "the length"), dtype)


@operator("outboard", "Shuffle")
def shuffle(draw: Value, x: Value) -> tuple[Value, Value]:
    """`x[indices]` for a random order of the first axis, and those int32 indices."""
    if x.ndim == 0:
        raise ShapeError(f"{x} has no axis to shuffle")
    indices = distributions.permutation(checked_draw(draw), x.shape[0], INT32)
    return p.gather(x, indices.astype(INT64), 0), indices


@operator("outboard", "Dropout")
def dropout(draw: Value, x: Operand, rate: Operand) -> Value:
    """Zeroes elements with probability `rate`, and divides the others by `1 - rate`."""
    x = p.strong(x)
    p.broadcast_to(p.as_value(rate), x.shape)  # This refuses a rate that does not fit.
    return distributions.dropout(checked_draw(draw), x, rate)[0]
