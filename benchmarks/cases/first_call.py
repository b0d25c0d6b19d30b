"""BERT-base's first call on a fresh server that has a warm kernel cache, and a new length."""

import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.figures import Figure, Row, Target
from benchmarks.peers import pytorch
from benchmarks.precisions import FLOAT32
from benchmarks.server import Server
from benchmarks.timing import timed


def bert(bench: Bench) -> Iterator[Row]:
    model = bench.exports.model("bert")
    path, batch = model.onnx_file(), model.inference_batches()[0]
    shorter = tuple(x[:, bench.sizes.tokens // 4 + 1 :].copy() for x in batch)
    reference = pytorch.inference_step(model, bench.device, FLOAT32)
    calls = {
        "first call, warm kernel cache": (batch, reference(*batch), Target("under", 10)),
        "then a new length": (shorter, reference(*shorter), Target("under", 1)),
    }
    with bench.server.workspace() as ws:
        ws.load_onnx(path)(*batch)  # which fills the cache

    with tempfile.TemporaryDirectory() as folder:
        # A copy, so that no later run finds in the cache what the new length had to compile.
        cache = shutil.copytree(bench.kernel_cache, Path(folder, "kernels"))
        with Server(bench.device, cache) as server, server.workspace() as ws:
            seconds, loaded = timed(partial(ws.load_onnx, path))
            yield Row(f"{model.name}, load_onnx", Figure(seconds))
            for what, (inputs, expected, target) in calls.items():
                with bench.attempt() as figure:
                    figure.value, outputs = timed(partial(loaded, *inputs))
                    figure.compare(list(outputs.values()), expected, FLOAT32.tolerance)
                yield Row(f"{model.name}, {what}", figure, target=bench.gpu_target(target))
