"""Elementwise primitives on NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.special

from outboard_kernels.cpu import pieces
from outboard_kernels.dtypes import BOOL, FLOAT32, FLOATS, INTEGERS, computed_in
from outboard_kernels.program import Spec

_NAMED_AS_IN_NUMPY = (
    "negative", "absolute", "sign", "floor", "ceil", "rint", "sqrt", "cbrt", "exp", "expm1", "log",
    "log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh", "arcsin", "arccos", "arctan", "arcsinh",
    "arccosh", "arctanh", "arctan2", "add", "subtract", "multiply", "divide", "floor_divide",
    "remainder", "fmod", "power", "maximum", "minimum", "equal", "not_equal", "less", "less_equal",
    "invert", "bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift",
)  # fmt: skip

# Below this many elements, one NumPy call beats several faster ones.
_MANY = 4096
_ONE = np.ones((), FLOAT32)  # NumPy would convert a Python number at each call.
BLOCK = 1 << 15  # elements that stay in the cache through many passes
# With this polynomial, tanh(x * polynomial(x * x)) is erf(x) to a relative 3e-7 in float32.
_ERF_POLYNOMIAL = (
    1.42021392e-07, -5.67080906e-06, 8.76484264e-05, -6.19806815e-04, -1.91812651e-04,
    1.02769054e-01, 1.12837923,
)  # fmt: skip


def erf(x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Compute erf in vector loops. SciPy's scalar loop would be a fifth of a transformer's time."""
    if x.dtype != FLOAT32 or x.size < _MANY:
        return scipy.special.erf(x, out=out)
    flags: Any = ["external_loop", "buffered"]
    with np.nditer(
        [x, out], flags, [["readonly"], ["writeonly", "allocate"]], buffersize=BLOCK
    ) as blocks:
        for block, result in blocks:
            square = block * block
            total = _ERF_POLYNOMIAL[0] * square
            for coefficient in _ERF_POLYNOMIAL[1:-1]:
                total += coefficient
                total *= square
            total += _ERF_POLYNOMIAL[-1]
            np.tanh(np.multiply(total, block, out=total), out=result)
        return blocks.operands[1]


def sigmoid(x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    out = np.negative(x, np.empty_like(x) if out is None else out)
    return np.divide(_ONE, np.add(np.exp(out, out), _ONE, out), out)


def relu(x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Use `clip` for floats: NumPy vectorizes it for scalar bounds, unlike `maximum`."""
    return x.clip(0, np.inf, out=out) if x.dtype.kind == "f" else np.maximum(x, 0, out=out)


def subtract_peak(x: np.ndarray, peak: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    unbroadcast = tuple(slice(None if stride else 1) for stride in peak.strides)
    if np.isfinite(peak[unbroadcast]).all():
        return np.subtract(x, peak, out=out)
    return np.positive(np.where(x == -np.inf, x, np.where(x == peak, 0, x - peak)), out=out)


KERNELS: dict[str, Callable[..., np.ndarray]] = {
    **{name: getattr(np, name) for name in _NAMED_AS_IN_NUMPY},
    "erf": erf,
    "sigmoid": sigmoid,
    "relu": relu,
    "subtract_peak": subtract_peak,
}
PRIMITIVES = frozenset({*KERNELS, "cast", "where"})


def in_tiles(
    kernel: Callable[..., np.ndarray],
    spec: Spec,
    takes_out: bool,
    *operands: np.ndarray,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Apply an elementwise kernel tile by tile, which also keeps its intermediate arrays small."""
    spread = [np.broadcast_to(x, spec.shape) if x.ndim else x for x in operands]
    # In `x + x.T`, writing one tile of `x` would change an operand of another.
    if out is None or any(x is not out and np.may_share_memory(x, out) for x in operands):
        like = next((x for x in operands if x.shape == spec.shape and all(x.strides)), None)
        out = np.empty(spec.shape, spec.dtype) if like is None else np.empty_like(like, spec.dtype)
    for tile in pieces.tiles_of(out):
        parts = [x[tile] if x.ndim else x for x in spread]
        if takes_out:
            kernel(*parts, out=out[tile])
        else:
            out[tile] = kernel(*parts)
    return out


def where(condition: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Select by arithmetic on the bits, since np.where branches and a mask is hard to predict."""
    if condition.ndim == 0 and a.size >= _MANY:  # One choice holds for all, as in a lerp.
        whole, unused = (a, b) if condition else (b, a)
        if _covers(whole, unused):
            return whole.copy("K")
    if condition.size < _MANY or a.dtype == BOOL:
        return np.where(condition, a, b)
    word = f"u{a.itemsize}"
    chosen, other = a.view(word), b.view(word)
    if other.ndim == 0 and other == 0:
        # The result takes the mask's layout, which is that of the activations it will meet next.
        out = np.empty_like(condition, word) if _covers(condition, a) else None
        return np.multiply(chosen, condition, out=out).view(a.dtype)
    result = (chosen ^ other) * condition
    result ^= other
    return result.view(a.dtype)


def _covers(x: np.ndarray, other: np.ndarray) -> bool:
    """Return whether `x` has the shape of both and a layout of its own, unlike a broadcast view."""
    return all(x.strides) and np.broadcast(x, other).shape == x.shape


def cast(x: np.ndarray, *, dtype: np.dtype) -> np.ndarray:
    """Convert like `astype`, but define what C leaves open: floats saturate, and NaN becomes 0."""
    if x.dtype not in FLOATS or dtype not in INTEGERS:
        return x.astype(dtype)
    x = x.astype(computed_in(x.dtype), copy=False)
    limits = np.iinfo(dtype)
    result = np.asarray(x).astype(dtype)
    np.copyto(result, limits.max, where=x >= float(limits.max))
    np.copyto(result, limits.min, where=x <= float(limits.min))
    np.copyto(result, 0, where=np.isnan(x))
    return result
