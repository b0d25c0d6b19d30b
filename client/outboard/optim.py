"""Optimizers whose state is named blobs, with PyTorch's formulas; clipping; and schedules."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from outboard import modes, ops
from outboard.eager.tensor import EagerTensor
from outboard.errors import (
    BlobNotFoundError,
    DtypeError,
    InvalidArgumentError,
    quoted,
    suggestion,
)
from outboard.ops.arguments import TensorLike
from outboard.state import Initial, create_or_resume
from outboard.tensor import Tensor, apply
from outboard.tracing import trees
from outboard.tracing.trace import current_trace
from outboard.wire import TensorSpec
from outboard.workspace import Workspace

__all__ = [
    "SGD", "Adam", "AdamW", "Optimizer", "clip_by_norm", "clip_by_value", "cosine_decay",
    "linear_decay", "step_decay", "with_warmup",
]  # fmt: skip

# From the number of steps taken so far, as a float64 tensor, to a factor on the learning rate.
Schedule: TypeAlias = Callable[[Tensor], TensorLike]


class Optimizer:
    """Updates the blobs that `parameters` names, inside a function or eagerly.

    Each has its moments in "PARAMETER/NAME.moment", and the first has the step count and the
    learning rate beside it. If those exist, training goes on from them.
    """

    def __init__(
        self,
        ws: Workspace,
        parameters: Iterable[str],
        lr: float,
        moments: tuple[str, ...],
        *,
        schedule: Schedule | None = None,
        max_grad_norm: float | None = None,
        name: str | None = None,
    ) -> None:
        self.parameters = _names(parameters)
        self._ws = ws
        self._name = name or type(self).__name__.lower()
        self._schedule, self._max_grad_norm = schedule, max_grad_norm
        self._moments = moments
        self._specs: dict[str, TensorSpec] = {}  # with the dtypes to compute in
        _require_range("lr", lr)
        self._steps, self._lr = (self._blob(min(self.parameters), part) for part in ("steps", "lr"))
        self.resumed = create_or_resume(ws, f"the optimizer {self._name!r}", self._state())
        self.lr = lr
        self._apply = ws.function(self._update_all)

    @property
    def lr(self) -> float:
        """The learning rate. Setting it reaches traced functions too, and compiles nothing."""
        return float(self._ws.fetch(self._lr))

    @lr.setter
    def lr(self, rate: float) -> None:
        self._ws.feed(self._lr, np.array(_require_range("lr", rate), np.float64))

    @property
    def steps(self) -> int:
        """How many steps have been taken, by earlier runs of the script too."""
        return int(self._ws.fetch(self._steps))

    def gradients(self, loss: Tensor) -> dict[str, Tensor]:
        """By parameter name."""
        if current_trace():
            return ops.grad(loss, {name: self._ws[name] for name in self.parameters})
        if not isinstance(loss, EagerTensor):
            raise InvalidArgumentError(
                f"the loss must be a tensor, not {type(loss).__name__}; a function gives arrays, "
                "so call the optimizer inside it"
            )
        names = set(self.parameters)
        leaves = [leaf for leaf in loss.leaves() if leaf.blob in names]
        if not leaves:
            raise InvalidArgumentError("the loss uses no parameter; read them with ws.parameter()")
        sums: dict[str, Tensor] = {}
        for leaf, part in zip(leaves, loss.gradients_by(leaves), strict=True):
            name = str(leaf.blob)
            sums[name] = sums[name] + part if name in sums else part
        return {n: sums[n] if n in sums else ops.zeros_like(self._ws[n]) for n in self.parameters}

    def apply(self, gradients: Mapping[str, TensorLike], lr: TensorLike = None) -> None:
        """Take one step, all or nothing. `lr` stands in for the optimizer's own, for this step."""
        if gradients.keys() != set(self.parameters):
            odd = min(gradients.keys() ^ set(self.parameters))
            raise InvalidArgumentError(f"gradients and parameters differ in {quoted(odd)}")
        # Eagerly, no history must split the step; in a function, detaching its results is enough.
        with modes.changed(tracks_gradients=current_trace() is not None):
            self._apply(dict(gradients), lr)

    def minimize(self, loss: Tensor, lr: TensorLike = None) -> None:
        """Take one step down the gradient of a scalar."""
        self.apply(self.gradients(loss), lr)

    def _update(
        self, value: Tensor, gradient: Tensor, moments: list[Tensor], lr: Tensor, steps: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """A parameter's new value and moments. `lr` and `steps`, this one included, are float64."""
        raise NotImplementedError

    def _update_all(self, gradients: dict[str, TensorLike], lr: TensorLike) -> None:
        ws = self._ws
        taken = ws[self._steps].astype(np.float64)
        rate = ops.astype(ws[self._lr] if lr is None else lr, np.float64)
        if self._schedule:
            rate = rate * self._schedule(taken)
        count = taken + 1
        if self._max_grad_norm is not None:
            gradients = clip_by_norm(gradients, self._max_grad_norm)
        for name, (dtype, shape) in self._specs.items():
            blobs = [self._blob(name, moment) for moment in self._moments]
            value = ws[name].astype(dtype)
            gradient = ops.broadcast_to(ops.astype(gradients[name], dtype), shape)
            value, moments = self._update(value, gradient, [ws[b] for b in blobs], rate, count)
            ws[name] = _like(value, ws[name]).detach()
            for blob, moment in zip(blobs, moments, strict=True):
                ws[blob] = moment.detach()
        ws[self._steps] += 1

    def _blob(self, parameter: str, part: str) -> str:
        return f"{parameter}/{self._name}.{part}"

    def _state(self) -> dict[str, Initial]:
        specs = self._ws.blobs()
        state = {self._steps: Initial((), dtype=np.int64), self._lr: Initial((), dtype=np.float64)}
        for name in self.parameters:
            if name not in specs:
                raise BlobNotFoundError(f"there is no blob {quoted(name)}{suggestion(name, specs)}")
            dtype, shape = specs[name]
            if dtype.kind in "biu":
                raise DtypeError(f"only floats can be trained, and {quoted(name)} is {dtype}")
            wide = np.dtype(np.float64 if dtype == np.float64 else np.float32)
            self._specs[name] = TensorSpec(wide, shape)
            zeros = Initial(shape, dtype=wide)
            state |= {self._blob(name, moment): zeros for moment in self._moments}
        return state


class SGD(Optimizer):
    def __init__(
        self,
        ws: Workspace,
        parameters: Iterable[str],
        lr: float,
        momentum: float = 0.0,
        *,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        self._momentum, self._nesterov = _require_range("momentum", momentum), nesterov
        self._weight_decay = _require_range("weight_decay", weight_decay)
        super().__init__(ws, parameters, lr, ("velocity",) if momentum else (), **options)

    def _update(
        self, value: Tensor, gradient: Tensor, moments: list[Tensor], lr: Tensor, steps: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        if self._weight_decay:
            gradient = gradient + self._weight_decay * value
        if moments:
            moments = [self._momentum * moments[0] + gradient]
            gradient = gradient + self._momentum * moments[0] if self._nesterov else moments[0]
        return value - _like(lr, value) * gradient, moments


class Adam(Optimizer):
    """Its weight decay is added to the gradient."""

    _decays_apart = False

    def __init__(
        self,
        ws: Workspace,
        parameters: Iterable[str],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        *,
        weight_decay: float | None = None,
        **options: Any,
    ) -> None:
        self._betas = [_require_range("a beta", beta, below=1) for beta in betas]
        self._eps = _require_range("eps", eps)
        default = 0.01 if self._decays_apart else 0.0
        self._weight_decay = _require_range(
            "weight_decay", default if weight_decay is None else weight_decay
        )
        super().__init__(ws, parameters, lr, ("mean", "square"), **options)

    def _update(
        self, value: Tensor, gradient: Tensor, moments: list[Tensor], lr: Tensor, steps: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        beta1, beta2 = self._betas
        if self._weight_decay and self._decays_apart:
            value = value * _like(1 - lr * self._weight_decay, value)
        elif self._weight_decay:
            gradient = gradient + self._weight_decay * value
        mean = beta1 * moments[0] + (1 - beta1) * gradient
        square = beta2 * moments[1] + (1 - beta2) * gradient * gradient
        deviation = ops.sqrt(square) / _like(ops.sqrt(1 - beta2**steps), value)
        step_size = _like(lr / (1 - beta1**steps), value)
        return value - step_size * mean / (deviation + self._eps), [mean, square]


class AdamW(Adam):
    """Adam whose weight decay, 0.01 unless given, shrinks the weights directly."""

    _decays_apart = True


def clip_by_norm(gradients: Any, max_norm: TensorLike) -> Any:
    """Scale nested gradients down together, so that their joint norm is at most `max_norm`."""
    leaves, structure = trees.flatten(gradients)
    norms = [ops.astype(ops.norm(ops.reshape(leaf, -1)), np.float64) for leaf in leaves]
    total = ops.norm(ops.stack(norms))
    ops.check(ops.greater_equal(ops.ones_like(total) * max_norm, 0), "max_norm cannot be negative")
    factor = ops.where(total > max_norm, max_norm / total, 1)
    return trees.unflatten(structure, (leaf * _like(factor, leaf) for leaf in leaves))


def clip_by_value(gradients: Any, limit: TensorLike) -> Any:
    """Limit each element of nested gradients to [-limit, limit]."""
    leaves, structure = trees.flatten(gradients)
    if not isinstance(limit, Tensor) and not np.all(limit >= 0):
        raise InvalidArgumentError(f"the limit must be 0 or more, not {limit}")
    return trees.unflatten(structure, (ops.clip(leaf, -limit, limit) for leaf in leaves))


def cosine_decay(steps: int, final: float = 0.0) -> Schedule:
    """From 1 down to `final` along half a cosine, and then level."""
    remaining = linear_decay(steps)
    return lambda taken: final + (1 - final) * (1 - ops.cos(math.pi * remaining(taken))) / 2


def linear_decay(steps: int, final: float = 0.0) -> Schedule:
    """From 1 down to `final` along a line, and then level."""
    _require_range("steps", steps, least=1)
    return lambda taken: 1 + (final - 1) * ops.minimum(taken / steps, 1)


def step_decay(every: int, factor: float = 0.1) -> Schedule:
    """Multiplies by `factor` once in `every` steps."""
    _require_range("every", every, least=1)
    return lambda taken: factor ** (taken // every)


def with_warmup(steps: int, then: Schedule | None = None) -> Schedule:
    """Rises to 1 along a line in `steps` steps. The other schedule starts after that."""
    _require_range("steps", steps, least=1)
    later = then or (lambda taken: 1.0)
    return lambda taken: ops.minimum((taken + 1) / steps, 1) * later(ops.maximum(taken - steps, 0))


def _names(parameters: Any) -> list[str]:
    is_several = isinstance(parameters, Iterable) and not isinstance(parameters, str)
    names = list(parameters) if is_several else [parameters]
    if not names or not all(isinstance(name, str) for name in names):
        raise InvalidArgumentError(
            "an optimizer needs the names of blobs to train, such as a module's `parameters`"
        )
    return list(dict.fromkeys(names))


def _like(value: TensorLike, other: TensorLike) -> Tensor:
    return apply("CastLike", value, other)


def _require_range(what: str, value: float, least: float = 0, below: float = math.inf) -> float:
    if not isinstance(value, int | float | np.number) or not least <= value < below:
        raise InvalidArgumentError(f"{what} must be a number in [{least}, {below}), not {value!r}")
    return float(value)
