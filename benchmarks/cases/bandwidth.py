"""Operations that memory bounds, on a large blob, against a copy on the same device.

A rate counts the fewest passes that the operation needs: one to read and one to write, as for the
copy, or only the write for random draws. To leave out the call, the time of the same function on a
blob of one row is subtracted. The notes have the rate through `map`, with nothing subtracted.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import stats
from torch.nn import functional

import outboard as ob
from benchmarks.bench import Bench
from benchmarks.figures import Figure, Row, Target
from benchmarks.precisions import FLOAT32
from benchmarks.timing import interleaved_seconds, median_seconds, timed

_WIDTH = 1024
_MAX_NORM = _WIDTH**0.5  # which half of the rows exceed
_SAMPLED_ROWS = 64
_COPIES_IN_FLIGHT = 10


class _Operation(NamedTuple):
    """Both functions take the rows, and a weight and a bias as long as one of them."""

    name: str
    ours: Callable[[Any, Any, Any], ob.Tensor]
    reference: Callable[[Any, Any, Any], torch.Tensor] | None
    passes: int = 2


_OPERATIONS = [
    _Operation(
        "Elementwise chain",
        lambda x, w, b: ob.tanh(x * w + b) * x + 0.5 * ob.relu(x),
        lambda x, w, b: torch.tanh(x * w + b) * x + 0.5 * torch.relu(x),
    ),
    _Operation("Softmax", lambda x, w, b: ob.softmax(x), lambda x, w, b: torch.softmax(x, -1)),
    _Operation(
        "Layer norm", ob.layer_norm, lambda x, w, b: functional.layer_norm(x, (_WIDTH,), w, b)
    ),
    _Operation(
        "Renorm",
        lambda x, w, b: ob.renorm(x, 2, 0, _MAX_NORM),
        lambda x, w, b: torch.renorm(x, 2, 0, _MAX_NORM),
    ),
    _Operation("Uniform draws", lambda x, w, b: ob.random.uniform(x.shape), None, passes=1),
]


def operations(bench: Bench) -> Iterator[Row]:
    nbytes, copy = bench.sizes.bandwidth_bytes, _copy_rate(bench)
    target = bench.gpu_target(Target("at least", 0.7))
    with bench.server.workspace() as ws:
        ws.seed(0)

        @ws.function
        def fill() -> None:
            ws["large"] = ob.random.normal((nbytes // 4 // _WIDTH, _WIDTH))
            ws["small"] = ob.random.normal((1, _WIDTH))
            ws["weight"], ws["bias"] = ob.random.normal((_WIDTH,)), ob.random.normal((_WIDTH,))

        fill()
        for operation in _OPERATIONS:
            name = f"{operation.name} on {nbytes >> 20} MiB"
            ours = _rate(bench, ws, operation)
            yield Row(name, ours, "copy", copy, target, "B/s", FLOAT32.name)


def _rate(bench: Bench, ws: ob.Workspace, operation: _Operation) -> Figure:
    @ws.function
    def step(blob: str) -> None:
        ws[f"{blob} result"] = operation.ours(ws[blob], ws["weight"], ws["bias"])

    moved = operation.passes * bench.sizes.bandwidth_bytes
    with bench.attempt() as figure:
        figure.first_call, _ = timed(lambda: step("large"))
        _check(ws, operation, figure)
        step("small")
        large, small = interleaved_seconds(
            [lambda: step("large"), lambda: step("small")], bench.options.seconds / 2
        )
        figure.value = moved / (large - small)
        figure.notes |= {"call_seconds": large, "one_row_seconds": small}
        figure.notes["rate_through_map"] = moved / bench.map_seconds(step, [("large",)])
    return figure


def _check(ws: ob.Workspace, operation: _Operation, figure: Figure) -> None:
    rows = np.linspace(0, ws.blobs()["large"].shape[0] - 1, _SAMPLED_ROWS).astype(np.int64)
    result = ws.fetch("large result", rows)
    if operation.reference:
        operands = ws.fetch("large", rows), ws.fetch("weight"), ws.fetch("bias")
        expected = operation.reference(*map(torch.from_numpy, operands)).numpy()
        figure.compare([result], [expected], FLOAT32.tolerance)
    elif not stats.kstest(result.ravel(), "uniform").pvalue > 1e-6:
        figure.error = "the draws are not uniform"


def _copy_rate(bench: Bench) -> Figure:
    with bench.attempt() as figure:
        nbytes = bench.sizes.bandwidth_bytes
        source = torch.arange(nbytes // 4, dtype=torch.float32, device=bench.device)
        target = torch.empty_like(source)

        def copy() -> None:
            for _ in range(_COPIES_IN_FLIGHT):
                target.copy_(source)
            target[-1].item()  # which waits for them

        figure.value = 2 * nbytes * _COPIES_IN_FLIGHT / median_seconds(copy, bench.options.seconds)
    return figure
