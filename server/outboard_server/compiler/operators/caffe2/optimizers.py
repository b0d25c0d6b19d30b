"""Parameter updates. The sparse ones apply a repeated index once for each time it occurs.

Momentum SGD subtracts its step, so its rate is positive. Adam, Adagrad and Adadelta add theirs.
"""

from collections.abc import Sequence

from outboard_kernels.dtypes import BOOL, FLOAT64, FLOATS, INTEGERS
from outboard_protocol.errors import InvalidArgumentError, LimitError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths.row_updates import RowUpdates
from outboard_server.compiler.operators.arguments import require_same_shape, scalar
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value

# With weight decay no scan applies, and the program grows with each repeat of an index.
_MAX_REPEATS_WITH_WEIGHT_DECAY = 256


@operator("caffe2", "Iter")
def count_iteration(iteration: Value) -> Value:
    """Adds 1 to a counter."""
    return p.reshape(iteration_of(iteration) + 1, iteration.shape)


@operator("caffe2", "CreateMutex")
def create_mutex() -> Value:
    """A token for AtomicIter. It locks nothing, since a workspace's runs never overlap."""
    return p.constant(False, BOOL)


@operator("caffe2", "AtomicIter")
def count_iteration_atomically(mutex: Value, iteration: Value) -> Value:
    """Adds 1 to a counter, as Iter does."""
    return count_iteration(iteration)


def iteration_of(counter: Value) -> Value:
    p.require_dtype(counter, INTEGERS, "an integer for the iteration")
    counter = scalar(counter, "the iteration")
    return p.guard(counter, counter >= 0, "the iteration must be 0 or more, not {}")


def _check(*tensors: Value) -> None:
    require_same_shape(*tensors)
    for tensor in tensors:
        p.require_dtype(tensor, FLOATS, "floats")


def _widened(*tensors: Value) -> list[Value]:
    _check(*tensors)
    return [p.widened(tensor) for tensor in tensors]


def _rounded(like: Sequence[Value], *results: Value) -> list[Value]:
    return [result.astype(x.dtype) for x, result in zip(like, results, strict=True)]


def _rate(lr: Value) -> Value:
    return p.widened(scalar(lr, "the learning rate"))


@operator("caffe2", "MomentumSGD")
def momentum_sgd(
    grad: Value, moment: Value, lr: Value, *, momentum: float = 0.0, nesterov: bool = False
) -> list[Value]:
    """Returns the step to subtract, and the moment `momentum * moment + lr * grad`."""
    g, m = _widened(grad, moment)
    m = momentum * m + _rate(lr) * g
    return _rounded([grad, moment], momentum * m + _rate(lr) * g if nesterov else m, m)


@operator("caffe2", "MomentumSGDUpdate")
def momentum_sgd_update(
    grad: Value,
    moment: Value,
    lr: Value,
    param: Value,
    *,
    momentum: float = 0.0,
    nesterov: bool = False,
) -> list[Value]:
    """MomentumSGD, which also returns the parameter less the step."""
    g, m, w = _widened(grad, moment, param)
    step, m = momentum_sgd(g, m, lr, momentum=momentum, nesterov=nesterov)
    return _rounded([grad, moment, param], step, m, w - step)


@operator("caffe2", "SparseMomentumSGDUpdate")
def sparse_momentum_sgd_update(
    grad: Value,
    moment: Value,
    lr: Value,
    param: Value,
    indices: Value,
    *,
    momentum: float = 0.0,
    nesterov: bool = False,
) -> list[Value]:
    """MomentumSGDUpdate on the rows that the indices name."""
    _check(param, moment)
    rows = RowUpdates(param, indices)
    push = _rate(lr) * p.widened(rows.sort(grad))
    m = rows.running(moment, push, momentum)
    step = momentum * m + push if nesterov else m
    return [rows.unsort(step, grad), rows.stored(moment, m), rows.added(param, -step)]


def _adam_step(
    m: Value, v: Value, counter: Value, beta1: float, beta2: float, epsilon: float, rectify: bool
) -> Value:
    t = iteration_of(counter).astype(FLOAT64) + 1
    bias1, bias2 = 1 - beta1**t, 1 - beta2**t
    step = (p.sqrt(bias2) / bias1).astype(m.dtype) * m / (p.sqrt(v) + epsilon)
    if not rectify:
        return step
    # RAdam (Liu et al., 2020) ignores the second moment until it averages over enough steps.
    limit = 2 / (1 - p.constant(beta2, FLOAT64)) - 1
    length = limit - 2 * t * beta2**t / bias2
    gain = p.sqrt((length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length))
    is_settled = length >= 5
    gain = p.where(is_settled, gain, 0).astype(m.dtype)
    return p.where(is_settled, gain * step, m / bias1.astype(m.dtype))


@operator("caffe2", "Adam")
def adam(
    param: Value,
    moment_1: Value,
    moment_2: Value,
    grad: Value,
    lr: Value,
    iteration: Value,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-5,
) -> list[Value]:
    """Adam's step number `iteration + 1`. Returns the parameter, both moments and the step."""
    w, m, v, g = _widened(param, moment_1, moment_2, grad)
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g * g
    step = _adam_step(m, v, iteration, beta1, beta2, epsilon, rectify=False)
    return _rounded([param, moment_1, moment_2, grad], w + _rate(lr) * step, m, v, step)


@operator("caffe2", "SparseAdam")
def sparse_adam(
    param: Value,
    moment_1: Value,
    moment_2: Value,
    indices: Value,
    grad: Value,
    lr: Value,
    iteration: Value,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-5,
    enableRAdam: bool = False,
) -> list[Value]:
    """Adam, or rectified Adam, on the rows that the indices name."""
    _check(param, moment_1, moment_2)
    rows = RowUpdates(param, indices)
    g = p.widened(rows.sort(grad))
    m = rows.running(moment_1, (1 - beta1) * g, beta1)
    v = rows.running(moment_2, (1 - beta2) * g * g, beta2)
    step = _adam_step(m, v, iteration, beta1, beta2, epsilon, enableRAdam)
    moments = rows.stored(moment_1, m), rows.stored(moment_2, v)
    return [rows.added(param, _rate(lr) * step), *moments, rows.unsort(step, grad)]


@operator("caffe2", "Adagrad")
def adagrad(
    param: Value,
    moment: Value,
    grad: Value,
    lr: Value,
    *,
    epsilon: float = 1e-5,
    decay: float = 1.0,
    weight_decay: float = 0.0,
) -> list[Value]:
    """Returns the parameter, the sum of squared gradients, each element's rate and the update."""
    w, v, g = _widened(param, moment, grad)
    if weight_decay:
        g += weight_decay * w
    v = decay * v + g * g
    rate = _rate(lr) / (p.sqrt(v) + epsilon)
    return _rounded([param, moment, grad, grad], w + rate * g, v, rate, rate * g)


@operator("caffe2", "SparseAdagrad")
def sparse_adagrad(
    param: Value,
    moment: Value,
    indices: Value,
    grad: Value,
    lr: Value,
    *,
    epsilon: float = 1e-5,
    decay: float = 1.0,
    weight_decay: float = 0.0,
) -> list[Value]:
    """Adagrad on the rows that the indices name."""
    if decay != 1:
        raise InvalidArgumentError(f"decay must be 1, not {decay}")
    _check(param, moment)
    rows = RowUpdates(param, indices)
    grad = p.widened(rows.sort(grad))

    def apply(g: Value) -> tuple[Value, Value]:
        v = rows.running(moment, g * g)
        return _rate(lr) * g / (p.sqrt(v) + epsilon), v

    update, v = apply(grad + weight_decay * rows.initial(param) if weight_decay else grad)
    # A gradient now depends on its row's earlier updates. Each pass gets one more of them right.
    for _ in range(_passes(rows.read_most_repeats()) - 1 if weight_decay else 0):
        update, v = apply(grad + weight_decay * rows.before(param, rows.running(param, update)))
    return [rows.added(param, update), rows.stored(moment, v)]


def _passes(repeats: int) -> int:
    """Round the number of repeats up to a power of two, so that batches share a few programs."""
    if repeats > _MAX_REPEATS_WITH_WEIGHT_DECAY:
        raise LimitError(
            f"with weight_decay an index may occur {_MAX_REPEATS_WITH_WEIGHT_DECAY} times, and one "
            f"occurs {repeats:,} times; sum the gradients of equal indices first"
        )
    return 1 << max(0, repeats - 1).bit_length()


@operator("caffe2", "Adadelta")
def adadelta(
    param: Value,
    moment: Value,
    moment_delta: Value,
    grad: Value,
    lr: Value,
    *,
    epsilon: float = 1e-5,
    decay: float = 0.95,
) -> list[Value]:
    """Returns the parameter, and the running mean squares of the gradient and of the step."""
    w, v, d, g = _widened(param, moment, moment_delta, grad)
    v = decay * v + (1 - decay) * g * g
    step = p.sqrt(d + epsilon) / p.sqrt(v + epsilon) * g
    d = decay * d + (1 - decay) * step * step
    return _rounded([param, moment, moment_delta], w + _rate(lr) * step, v, d)


@operator("caffe2", "RmsProp")
def rms_prop(
    grad: Value,
    mean_squares: Value,
    moment: Value,
    lr: Value,
    *,
    decay: float = 0.9,
    momentum: float = 0.0,
    epsilon: float = 1e-5,
) -> list[Value]:
    """Returns the step, the gradient's running mean square, and the moment, which is the step."""
    g, v, m = _widened(grad, mean_squares, moment)
    v += (1 - decay) * (g * g - v)
    m = momentum * m + _rate(lr) * g / p.sqrt(v + epsilon)
    return _rounded([grad, mean_squares, moment], m, v, m)
