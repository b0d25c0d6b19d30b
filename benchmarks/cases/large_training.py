"""Training ResNet-50 and GPT-2, and fine-tuning BERT-base: the time of a step, and peak memory.

PyTorch's memory is `max_memory_allocated`. Ours is how much more the driver has given out after
the steps than when a fresh server was idle. Warm steps give nothing back, so that is their
peak; and it counts what PyTorch's figure does not, such as free blocks and loaded kernels.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

import outboard as ob
from benchmarks.bench import Bench
from benchmarks.cases.training import Training
from benchmarks.figures import Figure, Row, Target
from benchmarks.models.gpt2 import Gpt2
from benchmarks.models.model import Model
from benchmarks.models.resnet import ResNetOnBytes
from benchmarks.precisions import BFLOAT16, FLOAT32, TF32, Precision
from benchmarks.server import Server


def resnet(bench: Bench) -> Iterator[Row]:
    return _rows(bench, bench.exports.model("resnet"))


def resnet_on_bytes(bench: Bench) -> Iterator[Row]:
    return _rows(bench, ResNetOnBytes(bench.sizes, lambda: bench.exports.file("resnet")))


def bert(bench: Bench) -> Iterator[Row]:
    bench.exports.wait()
    return _rows(bench, bench.exports.model("bert"))


def gpt2(bench: Bench) -> Iterator[Row]:
    return _rows(bench, Gpt2(bench.sizes), (BFLOAT16,), time_ratio=0.8, memory_ratio=1.0)


def _rows(
    bench: Bench,
    model: Model,
    precisions: tuple[Precision, ...] = (FLOAT32, TF32, BFLOAT16),
    time_ratio: float = 1.1,
    memory_ratio: float = 1.2,
) -> Iterator[Row]:
    for precision in bench.precisions(*precisions):
        training = Training(bench, model, precision, bench.device)
        eager = training.eager()
        with bench.fresh_server() as server:
            _load_libraries(server)
            mapped, _ = training.ours(server, singly=False)
        target = bench.gpu_target(Target("at most", time_ratio))
        yield training.row("map", mapped, "PyTorch eager", eager, target)

        our_peak, their_peak = (
            Figure(side.notes.get("peak_bytes"), error=side.error) for side in (mapped, eager)
        )
        target = bench.gpu_target(Target("at most", memory_ratio))
        memory = training.row("peak memory", our_peak, "PyTorch eager", their_peak, target)
        yield dataclasses.replace(memory, unit="B")
        yield from training.against_faster_modes(mapped)


def _load_libraries(server: Server) -> None:
    """cuBLAS and cuDNN take memory on first use, which PyTorch's figure leaves out too."""
    with server.workspace() as ws:
        ws.function(lambda x: ob.conv(x @ x, x))(np.ones((8, 8, 8, 8), np.float32))
