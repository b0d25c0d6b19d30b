"""What the length of a sequence costs: in loops, in plans, in attention and in a cache."""

import itertools
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

import outboard as ob
from benchmarks import machine
from benchmarks.bench import Bench
from benchmarks.cases.training import peak_bytes
from benchmarks.figures import Figure, Row, Target
from benchmarks.models.gpt2 import Block, TorchBlock
from benchmarks.models.model import feed_weights
from benchmarks.peers import onnx_runtime
from benchmarks.precisions import FLOAT32
from benchmarks.timing import interleaved_seconds, timed

_NEW_LENGTHS = 9
_HEADS, _HEAD_SIZE = 8, 64


def lstm(bench: Bench) -> Iterator[Row]:
    """It has 128 units in each direction, and gets a batch of 3 sequences of 64 features."""
    steps = bench.sizes.lstm_steps
    x = _normal(steps + _NEW_LENGTHS, 3, 64)
    known, new = x[:steps], [x[: steps + 1 + k] for k in range(_NEW_LENGTHS)]
    with (
        machine.confined_to(2),
        tempfile.TemporaryDirectory() as folder,
        bench.fresh_server("cpu") as server,
        server.workspace() as ws,
    ):
        path = _save_lstm(Path(folder, "lstm.onnx"))
        model, session = ws.load_onnx(path), onnx_runtime.like_a_model(path, 2)
        warm = [Figure(bench.call_seconds(partial(f, x=known), [()])) for f in (model, session)]
        warm[0].compare([model(x=known)["y"]], [session(x=known)["y"]], FLOAT32.tolerance)
        ours, results = _once_each(lambda x: model(x=x)["y"], new)
        theirs, expected = _once_each(lambda x: session(x=x)["y"], new)
        ours.compare(results, expected, FLOAT32.tolerance)
    name, peer = f"LSTM of {steps} steps", "ONNX Runtime CPU"
    yield Row(f"{name}, warm", warm[0], peer, warm[1], Target("at most", 4))
    yield Row(f"{name}, a new length", ours, peer, theirs, Target("at most", 12))


def traced_function(bench: Bench) -> Iterator[Row]:
    """One block of GPT-2, on one sequence."""
    size, shortest = bench.sizes.gpt2, bench.sizes.tokens // 4
    torch.manual_seed(0)
    reference, x = TorchBlock(size), _normal(1, shortest + 2 + _NEW_LENGTHS, size.width)
    inputs = [x[:, : shortest + k] for k in range(2 + _NEW_LENGTHS)]
    with bench.fresh_server() as server, server.workspace() as ws:
        feed_weights(ws, reference, "block.")
        function = ws.function(Block(ws, "block", size))
        for seen in inputs[:2]:
            function(seen)
        # Each new length is called twice, and is known the second time.
        calls = [[timed(partial(function, new)) for _ in range(2)] for new in inputs[2:]]
    new, known = (Figure(statistics.median(pair[k][0] for pair in calls)) for k in range(2))
    expected = [reference(torch.from_numpy(x)).detach().numpy() for x in inputs[2:]]
    new.compare([pair[0][1] for pair in calls], expected, FLOAT32.tolerance)
    yield Row("A traced function, a new length", new, "a known length", known)


def attention_memory(bench: Bench) -> Iterator[Row]:
    """How far causal attention and its gradient raise a fresh server's peak."""

    def gradients(*qkv: ob.Tensor) -> Any:
        return ob.grad(ob.square(ob.attention(*qkv, causal=True)).sum(), qkv)

    def measure(length: int) -> Figure:
        qkv = _normal(3, 1, _HEADS, length, _HEAD_SIZE)
        with bench.attempt() as figure, bench.fresh_server() as server, server.workspace() as ws:
            function = ws.function(gradients)
            function(*qkv[..., :8, :])  # The libraries take memory when they are first used.
            idle = peak_bytes(server)
            results = function(*qkv)
            figure.value = peak_bytes(server) - idle
            leaves = torch.tensor(qkv, requires_grad=True)
            attended = torch.nn.functional.scaled_dot_product_attention(*leaves, is_causal=True)
            attended.square().sum().backward()
            figure.compare(results, leaves.grad.numpy(), FLOAT32.tolerance)
        return figure

    short = bench.sizes.attention_tokens
    name = f"Attention and its gradient, {4 * short:,} tokens"
    yield Row(name, measure(4 * short), f"{short:,}", measure(short), Target("at most", 5), "B")


def cache_write(bench: Bench) -> Iterator[Row]:
    token = _normal(1, _HEADS, 1, _HEAD_SIZE)
    short = bench.sizes.cache_bytes // token.nbytes
    lengths = {"large": 100 * short, "small": short}
    with bench.server.workspace() as ws:

        @ws.function
        def write(name: str, token: ob.Tensor, position: ob.Tensor) -> None:
            ws[name] = ob.dynamic_update_slice(ws[name], token, position, axis=2)

        def write_next(name: str, positions: Iterator[np.int64]) -> None:
            write(name, token, next(positions))

        for name, length in lengths.items():
            ws.feed(name, np.zeros((1, _HEADS, length, _HEAD_SIZE), np.float32))
        writes = [partial(write_next, name, itertools.cycle(np.arange(4))) for name in lengths]
        large, small = map(Figure, interleaved_seconds([*writes], bench.options.seconds))
        for figure, (name, length) in zip((large, small), lengths.items(), strict=True):
            figure.compare([ws.fetch(name)], [token * (np.arange(length) < 4)[:, None]], 0)
    megabytes = bench.sizes.cache_bytes / 1e6
    name, peer = f"A token into a cache of {100 * megabytes:g} MB", f"{megabytes:g} MB"
    yield Row(name, large, peer, small, Target("at most", 1.5))


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _once_each(call: Callable[[Any], Any], inputs: Sequence[Any]) -> tuple[Figure, Sequence[Any]]:
    seconds, results = zip(*(timed(partial(call, x)) for x in inputs), strict=True)
    return Figure(statistics.median(seconds), seconds[0]), results


def _save_lstm(path: Path) -> str:
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        lstm (float[time, 3, 64] x) => (float[time, 2, 3, 128] y) {
            y = LSTM <hidden_size = 128, direction = "bidirectional"> (x, w, r)
        }""")
    for name, width in (("w", 64), ("r", 128)):
        weight = _normal(2, 4 * 128, width) / width**0.5
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(model, path)
    return str(path)
