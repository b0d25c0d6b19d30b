"""An MLP and LeNet, whose steps are so short that launching kernels is most of the work."""

import numpy as np
import torch
from torch.nn import functional

import outboard as ob
from benchmarks.models.model import Batch, Model, feed_weights


class Mlp(Model):
    name, batch_size = "MLP", 128

    def in_pytorch(self) -> torch.nn.Module:
        return _TorchMlp()

    def in_outboard(self, ws: ob.Workspace) -> ob.nn.Module:
        feed_weights(ws, self.module)
        return _Mlp(ws)

    def inputs(self, random: np.random.Generator, count: int) -> Batch:
        return (random.standard_normal((count, 784), np.float32),)


class _Mlp(ob.nn.Module):
    def __init__(self, ws: ob.Workspace) -> None:
        self.first = ob.nn.Linear(ws, "first", 784, 512)
        self.second = ob.nn.Linear(ws, "second", 512, 512)
        self.output = ob.nn.Linear(ws, "output", 512, 10)

    def __call__(self, x: ob.Tensor) -> ob.Tensor:
        return self.output(ob.relu(self.second(ob.relu(self.first(x)))))


class _TorchMlp(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = torch.nn.Linear(784, 512)
        self.second = torch.nn.Linear(512, 512)
        self.output = torch.nn.Linear(512, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.output(torch.relu(self.second(torch.relu(self.first(x)))))


class LeNet(Model):
    """As in Caffe's and Caffe2's MNIST tutorials, with a ReLU after each convolution."""

    name, batch_size = "LeNet", 64

    def in_pytorch(self) -> torch.nn.Module:
        return _TorchLeNet()

    def in_outboard(self, ws: ob.Workspace) -> ob.nn.Module:
        feed_weights(ws, self.module)
        return _LeNet(ws)

    def inputs(self, random: np.random.Generator, count: int) -> Batch:
        return (random.standard_normal((count, 1, 28, 28), np.float32),)


class _LeNet(ob.nn.Module):
    def __init__(self, ws: ob.Workspace) -> None:
        self.first = ob.nn.Conv(ws, "first", 1, 20, 5)
        self.second = ob.nn.Conv(ws, "second", 20, 50, 5)
        self.hidden = ob.nn.Linear(ws, "hidden", 800, 500)
        self.output = ob.nn.Linear(ws, "output", 500, 10)

    def __call__(self, x: ob.Tensor) -> ob.Tensor:
        x = ob.max_pool(ob.relu(self.first(x)), 2)
        x = ob.max_pool(ob.relu(self.second(x)), 2)
        return self.output(ob.relu(self.hidden(x.reshape(-1, 800))))


class _TorchLeNet(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = torch.nn.Conv2d(1, 20, 5)
        self.second = torch.nn.Conv2d(20, 50, 5)
        self.hidden = torch.nn.Linear(800, 500)
        self.output = torch.nn.Linear(500, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = functional.max_pool2d(torch.relu(self.first(x)), 2)
        x = functional.max_pool2d(torch.relu(self.second(x)), 2)
        return self.output(torch.relu(self.hidden(x.reshape(-1, 800))))
