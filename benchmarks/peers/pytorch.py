"""PyTorch in this process: host arrays in, host arrays out.

It has `cudnn.benchmark`, its default (foreach) optimizers, `inference_mode` and SDPA attention.
Images keep the default layout. A step runs eagerly, is replayed as a CUDA graph, or has its model
and its loss go through `torch.compile(mode="reduce-overhead")`.
"""

import contextlib
import copy
import gc
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeAlias

import numpy as np
import torch

from benchmarks.models.model import ExportedModel, Model
from benchmarks.precisions import Precision

Step: TypeAlias = Callable[..., Any]
Mode: TypeAlias = Literal["eager", "cuda-graph", "compile"]

# As `--peers` names each way of running that is faster than eager, and as a row does.
FASTER_MODES: dict[Mode, str] = {"cuda-graph": "CUDA graph", "compile": "torch.compile"}

_STEPS_BEFORE_CAPTURE = 2


def training_step(model: Model, device: str, precision: Precision, mode: Mode = "eager") -> Step:
    step = step_on_tensors(model, device, precision, mode)
    return _Replayed(step) if mode == "cuda-graph" else with_copies(step, device)


def step_on_tensors(model: Model, device: str, precision: Precision, mode: Mode = "eager") -> Step:
    """A training step whose batch and loss are on the device."""
    _configure(precision)
    module = copy.deepcopy(model.module).to(device).train()
    optimizer = model.pytorch_optimizer(module.parameters(), capturable=mode == "cuda-graph")
    dtype = getattr(torch, precision.autocast) if precision.autocast else None

    def loss_of(*batch: torch.Tensor) -> torch.Tensor:
        # A CUDA graph cannot have the cache of rounded weights, and each is used only once.
        with torch.autocast(device, dtype, enabled=dtype is not None, cache_enabled=False):
            return torch.nn.functional.cross_entropy(module(*batch[:-1]), batch[-1])

    forward = _compiled(loss_of) if mode == "compile" else loss_of

    def step(*batch: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = forward(*batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def inference_step(
    model: ExportedModel, device: str, precision: Precision, mode: Mode = "eager"
) -> Step:
    _configure(precision)
    module = copy.deepcopy(model.exported_module).to(device).eval()
    forward = _compiled(module) if mode == "compile" else module

    def step(*inputs: torch.Tensor) -> Any:
        with torch.inference_mode():
            return forward(*inputs)

    return _Replayed(step) if mode == "cuda-graph" else with_copies(step, device)


def release_memory(device: str) -> None:
    gc.collect()
    if device == "cuda":
        torch.cuda.empty_cache()


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _configure(precision: Precision) -> None:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = precision.tf32
    torch.backends.cuda.matmul.allow_tf32 = precision.tf32


def _compiled(function: Step) -> Step:
    # After a few compilations of one function's code, PyTorch would quietly run it eagerly.
    torch.compiler.reset()
    compiled = torch.compile(function, mode="reduce-overhead")

    def call(*inputs: torch.Tensor) -> Any:
        torch.compiler.cudagraph_mark_step_begin()  # the last step's results are on the host
        return compiled(*inputs)

    return call


def with_copies(step: Step, device: str) -> Step:
    return lambda *batch: _to_host(step(*[torch.from_numpy(x).to(device) for x in batch]))


class _Replayed:
    """Its first steps are eager, on a side stream, as the warm-up that capturing needs."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._calls = 0
        self._stream = torch.cuda.Stream()
        self._graph = torch.cuda.CUDAGraph()
        self._inputs: list[torch.Tensor] = []
        self._outputs: Any = None

    def __call__(self, *batch: np.ndarray) -> Any:
        self._calls += 1
        if self._calls == 1:
            self._inputs = [torch.from_numpy(x).to("cuda") for x in batch]
        for static, x in zip(self._inputs, batch, strict=True):
            static.copy_(torch.from_numpy(x))
        if self._calls <= _STEPS_BEFORE_CAPTURE:
            return self._warm_up()
        if self._outputs is None:
            with torch.cuda.graph(self._graph, stream=self._stream):  # records, and runs nothing
                self._outputs = self._step(*self._inputs)
        self._graph.replay()
        return _to_host(self._outputs)

    def _warm_up(self) -> Any:
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            outputs = self._step(*self._inputs)
        torch.cuda.synchronize()
        return _to_host(outputs)


def _to_host(outputs: Any) -> Any:
    return tuple(map(_to_host, outputs)) if isinstance(outputs, tuple) else outputs.cpu().numpy()
