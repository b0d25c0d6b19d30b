"""Inference at batch 1, from an ONNX file on our side and from the module that it came from."""

from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.agreement import Agreement
from benchmarks.bench import Bench
from benchmarks.figures import Figure, Row, Target
from benchmarks.models.model import ExportedModel
from benchmarks.peers import onnx_runtime, pytorch
from benchmarks.precisions import FLOAT32, TF32, Precision


def resnet(bench: Bench) -> Iterator[Row]:
    for precision in bench.precisions(FLOAT32, TF32):
        yield from _rows(bench, bench.exports.model("resnet"), precision)


def bert(bench: Bench) -> Iterator[Row]:
    for precision in bench.precisions(FLOAT32, TF32):
        yield from _rows(bench, bench.exports.model("bert"), precision)


def _rows(bench: Bench, model: ExportedModel, precision: Precision) -> Iterator[Row]:
    path, batches = model.onnx_file(), model.inference_batches()
    agreement = Agreement(batches, precision)

    def measure(make_step: Callable[[], pytorch.Step], is_reference: bool = False) -> Figure:
        with bench.attempt() as figure:
            step = make_step()
            (agreement.set_reference if is_reference else agreement.check)(step, figure)
            figure.value = bench.call_seconds(step, batches)
        return figure

    in_pytorch = partial(pytorch.inference_step, model, bench.device, precision)
    eager = measure(in_pytorch, is_reference=True)
    with bench.server.workspace() as ws:
        ours = measure(partial(model.inference_step, ws, precision))
    row = partial(Row, f"{model.name} inference", ours, precision=precision.name)
    yield row("PyTorch eager", eager, bench.gpu_target(Target("at most", 0.6)))
    for mode, peer in pytorch.FASTER_MODES.items():
        if bench.has_peer(mode):
            yield row(peer, measure(partial(in_pytorch, mode)))
    if bench.has_peer("onnxruntime") and precision == FLOAT32:
        yield row("ONNX Runtime CPU", measure(partial(onnx_runtime.inference_step, path)))
