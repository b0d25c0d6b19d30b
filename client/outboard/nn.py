"""Layers whose weights are named blobs. A layer whose blobs already exist uses them as they are."""

import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from outboard import random
from outboard._src import ops
from outboard._src.ops.arguments import Ints, TensorLike, integers, shape_of
from outboard._src.ops.layers import Padding
from outboard._src.state import Initial, create_or_resume
from outboard._src.tensor import Tensor
from outboard._src.trace_cache.user_code import counts_as_user_code
from outboard._src.workspace import Workspace
from outboard_protocol.errors import InvalidArgumentError

__all__ = [
    "Attention", "BatchNorm", "Conv", "ConvTranspose", "Dropout", "Embedding", "GroupNorm",
    "LayerNorm", "Linear", "Module", "RMSNorm", "Sequential",
]  # fmt: skip


class Module:
    """The base class of models. It finds the layers in its attributes, also in lists and dicts."""

    @property
    def parameters(self) -> list[str]:
        """The names of the blobs to train."""
        return list({name: None for part in _modules_in(vars(self)) for name in part.parameters})


def _modules_in(value: Any) -> Iterator[Module]:
    if isinstance(value, Module):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _modules_in(item)


class Sequential(Module):
    """Calls layers or functions in order, and passes `training` on to those that take it."""

    def __init__(self, *layers: Callable[..., Any]) -> None:
        for layer in layers:
            if not callable(layer):
                raise InvalidArgumentError(
                    f"Sequential takes layers and functions, not a {type(layer).__name__}"
                )
        self.layers = list(layers)

    @counts_as_user_code
    def __call__(self, x: Any, *, training: bool | None = None) -> Any:
        for layer in self.layers:
            is_told = training is not None and _takes_training(layer)
            x = layer(x, training=training) if is_told else layer(x)
        return x

    def __len__(self) -> int:
        return len(self.layers)

    @counts_as_user_code
    def __getitem__(self, key: int | slice) -> Any:
        return Sequential(*self.layers[key]) if isinstance(key, slice) else self.layers[key]


def _takes_training(layer: Callable[..., Any]) -> bool:
    try:
        return "training" in inspect.signature(layer).parameters
    except ValueError:  # Some functions that are written in C have no signature.
        return False


class _Layer(Module):
    """A layer with the blob "name.weight", and optionally "name.bias" and untrained statistics."""

    def __init__(
        self, ws: Workspace, name: str, weight: Initial, bias: Initial | None, **statistics: Initial
    ) -> None:
        self.name = name
        self._ws = ws
        self._trained = {"weight": weight} | ({"bias": bias} if bias else {})
        blobs = {f"{name}.{part}": how for part, how in (self._trained | statistics).items()}
        self.resumed = create_or_resume(ws, f"the layer {name!r}", blobs)

    @property
    def parameters(self) -> list[str]:
        return [f"{self.name}.{part}" for part in self._trained]

    @property
    def weight(self) -> Tensor:
        return self._ws.parameter(f"{self.name}.weight")

    @property
    def bias(self) -> Tensor | None:
        return self._ws.parameter(f"{self.name}.bias") if "bias" in self._trained else None


def _uniform(shape: tuple[int, ...], outputs: int, bias: bool) -> tuple[Initial, Initial | None]:
    """Return PyTorch's default for a weight and a bias: uniform within 1 / sqrt(fan_in) of 0."""

    def draw(drawn: tuple[int, ...]) -> Tensor:
        return (2 * random.uniform(drawn) - 1) / math.sqrt(max(1, math.prod(shape[1:])))

    return Initial(shape, draw), Initial((outputs,), draw) if bias else None


class Linear(_Layer):
    """A fully connected layer, which computes `x @ weight.T + bias`."""

    def __init__(
        self, ws: Workspace, name: str, inputs: int, outputs: int, bias: bool = True
    ) -> None:
        super().__init__(ws, name, *_uniform((outputs, inputs), outputs, bias))

    def __call__(self, x: TensorLike) -> Tensor:
        y, bias = x @ self.weight.T, self.bias
        return y if bias is None else y + bias


class Conv(_Layer):
    """A layer of `ob.conv`. `size` has an extent for each spatial axis; one number means 2-D."""

    def __init__(
        self,
        ws: Workspace,
        name: str,
        channels: int,
        filters: int,
        size: Ints,
        stride: Ints = 1,
        padding: Padding = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        _require_groups(channels, filters, groups)
        shape = (filters, channels // groups, *_window(size))
        super().__init__(ws, name, *_uniform(shape, filters, bias))
        self._settings = stride, padding, dilation, groups

    def __call__(self, x: TensorLike) -> Tensor:
        return ops.conv(x, self.weight, self.bias, *self._settings)


class ConvTranspose(_Layer):
    """A layer of `ob.conv_transpose`. `size` is read as in `Conv`."""

    def __init__(
        self,
        ws: Workspace,
        name: str,
        channels: int,
        filters: int,
        size: Ints,
        stride: Ints = 1,
        padding: Padding = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        output_padding: Ints = 0,
    ) -> None:
        _require_groups(channels, filters, groups)
        shape = (channels, filters // groups, *_window(size))
        super().__init__(ws, name, *_uniform(shape, filters, bias))
        self._settings = stride, padding, dilation, groups
        self._output_padding = output_padding

    def __call__(self, x: TensorLike) -> Tensor:
        return ops.conv_transpose(
            x, self.weight, self.bias, *self._settings, output_padding=self._output_padding
        )


def _require_groups(channels: int, filters: int, groups: int) -> None:
    if groups < 1 or channels % groups or filters % groups:
        raise InvalidArgumentError(
            f"{channels} channels and {filters} filters do not make {groups} groups"
        )


def _window(size: Ints) -> list[int]:
    return integers(size, "the size") * (1 if np.ndim(size) else 2)


class Embedding(_Layer):
    """Looks up rows of a table, whose values start as normal with standard deviation `std`."""

    def __init__(self, ws: Workspace, name: str, count: int, width: int, std: float = 1.0) -> None:
        super().__init__(ws, name, Initial((count, width), lambda s: std * random.normal(s)), None)

    def __call__(self, indices: TensorLike) -> Tensor:
        return ops.take(self.weight, indices, axis=0)


class LayerNorm(_Layer):
    """Standardises the last axis, then scales and shifts it."""

    def __init__(self, ws: Workspace, name: str, width: int, eps: float = 1e-5) -> None:
        super().__init__(ws, name, Initial((width,), ops.ones), Initial((width,)))
        self._eps = eps

    def __call__(self, x: TensorLike) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, eps=self._eps)


class RMSNorm(_Layer):
    """Divides the last axis by its root mean square, then scales it."""

    def __init__(self, ws: Workspace, name: str, width: int, eps: float = 1e-5) -> None:
        super().__init__(ws, name, Initial((width,), ops.ones), None)
        self._eps = eps

    def __call__(self, x: TensorLike) -> Tensor:
        return ops.rms_norm(x, self.weight, eps=self._eps)


class GroupNorm(_Layer):
    """Standardises each sample's groups of channels, then scales and shifts each channel."""

    def __init__(
        self, ws: Workspace, name: str, groups: int, channels: int, eps: float = 1e-5
    ) -> None:
        if groups < 1 or channels % groups:
            raise InvalidArgumentError(f"{channels} channels do not make {groups} groups")
        super().__init__(ws, name, Initial((channels,), ops.ones), Initial((channels,)))
        self._groups, self._eps = groups, eps

    def __call__(self, x: TensorLike) -> Tensor:
        return ops.group_norm(x, self._groups, self.weight, self.bias, eps=self._eps)


class BatchNorm(_Layer):
    """Standardises each channel, and keeps running statistics as PyTorch does."""

    def __init__(
        self, ws: Workspace, name: str, channels: int, momentum: float = 0.1, eps: float = 1e-5
    ) -> None:
        zeros, ones = Initial((channels,)), Initial((channels,), ops.ones)
        super().__init__(ws, name, ones, zeros, running_mean=zeros, running_var=ones)
        self._momentum, self._eps = momentum, eps

    def __call__(self, x: TensorLike, *, training: bool) -> Tensor:
        names = f"{self.name}.running_mean", f"{self.name}.running_var"
        old = [self._ws[name] for name in names]
        # With a momentum of 1, the statistics that come back are the batch's own.
        y, mean, variance = ops.batch_norm(
            x, self.weight, self.bias, *old, training=training, momentum=1.0, eps=self._eps
        )
        if training:
            samples, _, *space = shape_of(y)
            count = samples * math.prod(space)
            if count < 2:
                raise InvalidArgumentError(
                    f"training {self.name!r} needs 2 values for each channel"
                )
            batch = mean.detach(), variance.detach() * (count / (count - 1))
            for name, running, new in zip(names, old, batch, strict=True):
                self._ws[name] = running + self._momentum * (new - running)
        return y


def _checked_rate(rate: float) -> float:
    if not 0 <= rate <= 1:
        raise InvalidArgumentError(f"a dropout rate of {rate} is not in [0, 1]")
    return rate


class Dropout(Module):
    """In training, zeroes elements with probability `rate` and scales up the rest."""

    def __init__(self, rate: float = 0.5) -> None:
        self.rate = _checked_rate(rate)

    @counts_as_user_code
    def __call__(self, x: Tensor, *, training: bool) -> Tensor:
        return random.dropout(x, self.rate) if training and self.rate else x


class Attention(Module):
    """Multi-head attention over (batch, length, width), of `x` to itself or to a context."""

    def __init__(
        self,
        ws: Workspace,
        name: str,
        width: int,
        heads: int,
        bias: bool = True,
        dropout: float = 0.0,
    ) -> None:
        if heads < 1 or width % heads:
            raise InvalidArgumentError(f"a width of {width} does not split into {heads} heads")
        self._heads = heads
        self.dropout = _checked_rate(dropout)
        self.query, self.key, self.value, self.output = (
            Linear(ws, f"{name}.{part}", width, width, bias)
            for part in ("query", "key", "value", "output")
        )

    @counts_as_user_code
    def __call__(
        self,
        x: TensorLike,
        context: TensorLike = None,
        *,
        mask: TensorLike = None,
        causal: bool = False,
        training: bool | None = None,
    ) -> Tensor:
        """Attend. A mask of bools is true where that is allowed; one of floats is added."""
        if self.dropout and training is None:
            raise InvalidArgumentError("attention with dropout needs training=True or False")
        context = x if context is None else context
        queries = self.query(x)
        q, k, v = map(self._split, (queries, self.key(context), self.value(context)))
        rate = self.dropout if training else None
        attended = ops.attention(q, k, v, mask, causal=causal, dropout=rate)
        return self.output(attended.swapaxes(1, 2).reshape(shape_of(queries)))

    def _split(self, x: Tensor) -> Tensor:
        *leading, width = shape_of(x)
        return x.reshape(*leading, self._heads, width // self._heads).swapaxes(1, 2)
