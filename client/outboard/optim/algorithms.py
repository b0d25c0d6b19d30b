"""The update rules of SGD, Adam and AdamW, with PyTorch's formulas."""

from collections.abc import Sequence
from typing import Any

from outboard._src import ops
from outboard._src.tensor import Tensor
from outboard._src.workspace import Workspace
from outboard.optim.arguments import Parameters, Settings
from outboard.optim.optimizer import Optimizer, Update
from outboard.optim.precision import cast_like


class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum and weight decay."""

    def __init__(
        self,
        ws: Workspace,
        parameters: Parameters,
        lr: float,
        momentum: float = 0.0,
        *,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "nesterov": nesterov,
            "weight_decay": weight_decay,
        }
        super().__init__(ws, parameters, defaults, **options)

    def _moments(self, settings: Settings) -> Sequence[str]:
        return ["velocity"] if settings["momentum"] else []

    def _updated(self, update: Update) -> tuple[Tensor, list[Tensor]]:
        value, gradient, moments, lr, settings, _ = update
        if decay := settings["weight_decay"]:
            gradient = gradient + decay * value
        if momentum := settings["momentum"]:
            moments = [velocity := momentum * moments[0] + gradient]
            gradient = gradient + momentum * velocity if settings["nesterov"] else velocity
        return value - cast_like(lr, value) * gradient, moments


class Adam(Optimizer):
    """The Adam optimizer. Its weight decay is added to the gradient, unlike that of `AdamW`."""

    _counts_updates = True
    _decouples_decay = False

    def __init__(
        self,
        ws: Workspace,
        parameters: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        *,
        weight_decay: float | None = None,
        **options: Any,
    ) -> None:
        if weight_decay is None:
            weight_decay = 0.01 if self._decouples_decay else 0.0
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(ws, parameters, defaults, **options)

    def _moments(self, settings: Settings) -> Sequence[str]:
        return ["mean", "square"]

    def _updated(self, update: Update) -> tuple[Tensor, list[Tensor]]:
        value, gradient, (mean, square), lr, settings, number = update
        assert number is not None
        (beta1, beta2), decay = settings["betas"], settings["weight_decay"]
        if decay and self._decouples_decay:
            value = value * cast_like(1 - lr * decay, value)
        elif decay:
            gradient = gradient + decay * value
        mean = beta1 * mean + (1 - beta1) * gradient
        square = beta2 * square + (1 - beta2) * gradient * gradient

        # The bias of `square` is corrected in these two numbers, which saves a pass over it.
        def correction(n: Tensor) -> Tensor:
            return ops.sqrt(1 - beta2**n)

        step_size = number.map(lambda n: cast_like(lr * correction(n) / (1 - beta1**n), value))
        eps = number.map(lambda n: cast_like(settings["eps"] * correction(n), value))
        return value - step_size * mean / (ops.sqrt(square) + eps), [mean, square]


class AdamW(Adam):
    """Adam whose weight decay, 0.01 unless given, shrinks the weights directly."""

    _decouples_decay = True
