"""What the cases need to know of a model, and the steps that Outboard takes with one."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
import torch

import outboard as ob
from benchmarks.precisions import Precision

Batch: TypeAlias = tuple[np.ndarray, ...]


class Model:
    """A classifier. Unless a subclass says otherwise, it trains by SGD with momentum."""

    name: str
    batch_size: int
    classes = 10
    learning_rate = 0.01

    @functools.cached_property
    def module(self) -> torch.nn.Module:
        """On the CPU. Whoever trains it takes a copy."""
        torch.manual_seed(0)
        return self.in_pytorch()

    def in_pytorch(self) -> torch.nn.Module:
        """From the inputs to logits."""
        raise NotImplementedError

    def in_outboard(self, ws: ob.Workspace) -> Any:
        """An `ob.nn.Module` from the inputs to logits, with the weights of `module`."""
        raise NotImplementedError

    def inputs(self, random: np.random.Generator, count: int) -> Batch:
        raise NotImplementedError

    def pytorch_optimizer(self, weights: Iterable[Any], capturable: bool) -> torch.optim.Optimizer:
        return torch.optim.SGD(weights, self.learning_rate, momentum=0.9)

    def outboard_optimizer(self, ws: ob.Workspace, weights: list[str]) -> ob.optim.Optimizer:
        return ob.optim.SGD(ws, weights, self.learning_rate, momentum=0.9)

    def training_batches(self) -> list[Batch]:
        """Inputs, then labels. They are few, so that the first losses show what was learned."""
        random, count = np.random.default_rng(0), self.batch_size
        return [
            (*self.inputs(random, count), random.integers(self.classes, size=count))
            for _ in range(2)
        ]

    def training_step(self, ws: ob.Workspace, precision: Precision) -> ob.Function:
        """From a batch to its loss."""
        net = self.in_outboard(ws)
        optimizer = self.outboard_optimizer(ws, net.parameters)

        @ws.function(tf32=precision.tf32)
        def step(*batch: ob.Tensor) -> ob.Tensor:
            with ob.autocast(precision.autocast):
                loss = ob.cross_entropy(net(*batch[:-1]), batch[-1])
            optimizer.minimize(loss)
            return loss

        return step


class ExportedModel(Model):
    """One whose inference goes through ONNX. `onnx_file` waits for the export, and names it."""

    def __init__(self, onnx_file: Callable[[], str]) -> None:
        self.onnx_file = onnx_file

    @property
    def exported_module(self) -> torch.nn.Module:
        """From the inputs to a tuple of outputs."""
        raise NotImplementedError

    def export(self, path: str) -> None:
        raise NotImplementedError

    def inference_batches(self) -> list[Batch]:
        random = np.random.default_rng(0)
        return [self.inputs(random, 1) for _ in range(2)]

    def inference_step(self, ws: ob.Workspace, precision: Precision) -> ob.Function:
        model = ws.load_onnx(self.onnx_file())
        return ws.function(lambda *inputs: tuple(model(*inputs).values()), tf32=precision.tf32)


def feed_weights(ws: ob.Workspace, module: torch.nn.Module, prefix: str = "") -> None:
    """Under PyTorch's names, where layers of those names then find them."""
    for name, tensor in module.state_dict(prefix=prefix).items():
        if tensor.is_floating_point():
            ws.feed(name, tensor)
