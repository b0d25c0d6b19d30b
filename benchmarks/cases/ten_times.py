"""How time and memory grow with ten times the work, on a CPU server.

The time is that of the whole piece of work, with its tracing and compiling. The memory is how far
a fresh server's peak rises above what it holds when idle.
"""

import itertools
import statistics
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import outboard as ob
from benchmarks.bench import Bench
from benchmarks.figures import Figure, Row, Target
from benchmarks.machine import peak_memory, resident_memory
from benchmarks.timing import timed

_ROUNDS = 3
_TARGET = Target("at most", 12)

# Does the work at some size. Each gets another scale, so that the server has no plan for it yet.
Work = Callable[[ob.Workspace, int, np.float32], None]


def growth(bench: Bench) -> Iterator[Row]:
    yield from _rows(bench, "operators", _differentiate_chain, bench.sizes.operators)
    yield from _rows(bench, "blobs", _update_blobs, bench.sizes.blobs)
    yield from _rows(bench, "tensor bytes", _scale_tensor, bench.sizes.tensor_bytes)


def _rows(bench: Bench, what: str, work: Work, size: int) -> Iterator[Row]:
    scales = (np.float32(1 / n) for n in itertools.count(2))
    seconds: dict[int, list[float]] = {size: [], 10 * size: []}
    memory: dict[int, int] = {}
    with bench.fresh_server("cpu") as server:
        with server.workspace() as ws:
            work(ws, 4, next(scales))
        idle = resident_memory(server.process.pid)
        for amount in [size, 10 * size] * _ROUNDS:
            with server.workspace() as ws:
                seconds[amount].append(timed(partial(work, ws, amount, next(scales)))[0])
            memory.setdefault(amount, peak_memory(server.process.pid) - idle)
    name, peer = f"Ten times the {what}", f"{size:,}"
    small, large = (Figure(statistics.median(times)) for times in seconds.values())
    yield Row(f"{name}, time", large, peer, small, _TARGET)
    small, large = map(Figure, memory.values())
    yield Row(f"{name}, memory", large, peer, small, _TARGET, "B")


def _differentiate_chain(ws: ob.Workspace, operators: int, scale: np.float32) -> None:
    @ws.function
    def slope(x: ob.Tensor) -> ob.Tensor:
        y = x
        for _ in range(operators // 2):
            y = ob.sin(y) + x
        return ob.grad(scale * y.sum(), x)

    expected = float(scale) * (operators // 2 + 1)
    for _ in range(2):
        np.testing.assert_allclose(slope(np.zeros(1, np.float32)), expected, rtol=1e-3)


def _update_blobs(ws: ob.Workspace, blobs: int, scale: np.float32) -> None:
    names = [f"w{number}" for number in range(blobs)]
    for name in names:
        ws.feed(name, np.ones(1024, np.float32))

    @ws.function
    def update() -> None:
        for name in names:
            ws[name] *= scale

    for _ in range(2):
        update()
    np.testing.assert_equal([len(ws.blobs()), ws.fetch(names[-1])[0]], [blobs, scale * scale])


def _scale_tensor(ws: ob.Workspace, nbytes: int, scale: np.float32) -> None:
    ws.feed("x", np.ones(nbytes // 4, np.float32))

    @ws.function
    def update() -> None:
        ws["y"] = scale * ws["x"] + 1

    update()
    np.testing.assert_equal(ws.fetch("y")[-1], scale + 1)
