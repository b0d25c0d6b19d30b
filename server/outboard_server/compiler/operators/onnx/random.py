"""Random tensors and dropout."""

import numpy as np

from outboard_kernels.dtypes import BOOL, FLOAT32, INT32, INT64
from outboard_protocol.errors import DtypeError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import distributions
from outboard_server.compiler.operators.arguments import require_rank, scalar
from outboard_server.compiler.operators.registry import Ints, operator
from outboard_server.compiler.primitives import Value
from outboard_server.compiler.scope import Scope


@operator("onnx", "RandomUniform", random=True)
def random_uniform(
    *, shape: Ints, low: float = 0.0, high: float = 1.0, dtype: np.dtype = FLOAT32
) -> Value:
    """Uniform numbers between `low` and `high`."""
    return distributions.uniform_between(p.next_draw(), shape, low, high, dtype)


@operator("onnx", "RandomUniformLike", random=True)
def random_uniform_like(
    x: Value, *, low: float = 0.0, high: float = 1.0, dtype: np.dtype | None = None
) -> Value:
    """Uniform numbers, with the shape and by default the dtype of `x`."""
    dtype = x.dtype if dtype is None else dtype
    return random_uniform(shape=x.shape, low=low, high=high, dtype=dtype)


@operator("onnx", "RandomNormal", random=True)
def random_normal(
    *, shape: Ints, mean: float = 0.0, scale: float = 1.0, dtype: np.dtype = FLOAT32
) -> Value:
    """Normal numbers whose standard deviation is `scale`."""
    return distributions.normal_around(p.next_draw(), shape, mean, scale, dtype)


@operator("onnx", "RandomNormalLike", random=True)
def random_normal_like(
    x: Value, *, mean: float = 0.0, scale: float = 1.0, dtype: np.dtype | None = None
) -> Value:
    """Normal numbers, with the shape and by default the dtype of `x`."""
    dtype = x.dtype if dtype is None else dtype
    return random_normal(shape=x.shape, mean=mean, scale=scale, dtype=dtype)


@operator("onnx", "Bernoulli", random=True)
def bernoulli(probability: Value, *, dtype: np.dtype | None = None) -> Value:
    """1 with each probability, and otherwise 0."""
    outcomes = distributions.bernoulli(p.next_draw(), probability.shape, probability)
    return outcomes.astype(probability.dtype if dtype is None else dtype)


@operator("onnx", "Multinomial", random=True)
def multinomial(logits: Value, *, sample_size: int = 1, dtype: np.dtype = INT32) -> Value:
    """For each row of unnormalised log-probabilities, classes drawn with replacement."""
    require_rank(logits, 2)
    if logits.shape[1] == 0:
        raise ShapeError(f"{logits} has no classes")
    if dtype not in (INT32, INT64):
        raise DtypeError(f"the dtype must be int32 or int64, not {dtype}")
    return distributions.categorical(p.next_draw(), logits, sample_size).astype(dtype)


@operator("onnx", "Dropout", random=True)
def dropout(
    x: Value, ratio: Value | None = None, training_mode: Value | None = None, *, scope: Scope
) -> tuple[Value, Value]:
    """In training, zeroes a `ratio` (default 0.5) and scales up the rest. Also returns the mask."""
    if training_mode is None or scope.training is not None:
        training_mode = p.constant(scope.is_training(False), BOOL)
    is_training = scalar(training_mode, "training_mode")
    if is_training.known is not None and not is_training.known:
        return x, p.full(x.shape, True, BOOL)
    rate = 0.5 if ratio is None else scalar(ratio, "the ratio")
    return distributions.dropout(p.next_draw(), x, p.where(is_training, rate, 0))


@operator("onnx", "Dropout@11", random=True)
def dropout_11(x: Value, *, ratio: float = 0.5, scope: Scope) -> tuple[Value, Value]:
    """Dropout with no flag of its own, so it acts only in a call that asks for training."""
    return dropout(x, p.constant(ratio, FLOAT32), scope=scope)


@operator("onnx", "Dropout@9", random=True)
def dropout_9(x: Value, *, ratio: float = 0.5, scope: Scope) -> tuple[Value, Value]:
    """Dropout@11, with the mask in the dtype of `x`."""
    y, mask = dropout_11(x, ratio=ratio, scope=scope)
    return y, mask.astype(x.dtype)
