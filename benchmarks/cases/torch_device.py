"""PyTorch programs on the device "outboard".

They run in child processes. Registering the device makes it PyTorch's accelerator, and has to come
before a process's first `backward()`, so it cannot share a process with the peers.
"""

import gc
import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import outboard as ob
from benchmarks import machine, timing
from benchmarks.agreement import Agreement
from benchmarks.bench import Bench, Options
from benchmarks.cases.training import Training
from benchmarks.children import Child
from benchmarks.figures import Figure, Row, Target, attempt
from benchmarks.models.bert import StockBert
from benchmarks.models.gpt2 import Gpt2
from benchmarks.models.model import Model
from benchmarks.peers import pytorch
from benchmarks.precisions import BFLOAT16, FLOAT32, TF32, Precision
from benchmarks.server import Server

MakeModel = Callable[[Bench], Model]  # The child makes its own model, from the same seed.
Measure = Callable[[Bench, Figure], None]


def bert_on_two_cores(bench: Bench) -> Iterator[Row]:
    """PyTorch has both cores to itself. Our client and our server share them."""
    # With dropout each side drops other elements, so only a loss that is NaN counts as a failure.
    settings = (0.0, FLOAT32), (0.1, FLOAT32._replace(tolerance=math.inf))
    with machine.confined_to(2), pytorch.threads(2), bench.fresh_server("cpu") as server:
        pending = []
        for dropout, precision in settings:
            make_model = partial(_bert, dropout=dropout)
            training = Training(bench, make_model(bench), precision, "cpu")
            eager = training.eager()
            for how, ratio in (("function", 1.5), ("directly", 2.0)):
                target = Target("at most", ratio)
                row = training.row(f"torch, {how}", Figure(), "PyTorch eager", eager, target)
                pending.append(
                    (row, partial(_step, make_model, precision, training.agreement, how))
                )
        yield from _measured(bench, server, pending)


def against_the_sdk(bench: Bench) -> Iterator[Row]:
    """Both sides are called one step at a time, and are checked against local PyTorch."""
    target, pending = bench.gpu_target(Target("at most", 1.1)), []
    for make_model, precisions in ((_resnet, (FLOAT32, TF32, BFLOAT16)), (_gpt2, (BFLOAT16,))):
        for precision in bench.precisions(*precisions):
            training = Training(bench, make_model(bench), precision, bench.device)
            training.eager()
            pytorch.release_memory(bench.device)
            with bench.fresh_server() as server:
                _, sdk = training.ours(server)
            row = training.row("torch, function", Figure(), "our SDK", sdk, target)
            measure = partial(_step, make_model, precision, training.agreement, "function")
            pending.append((row, measure))
    with bench.fresh_server() as server:
        yield from _measured(bench, server, pending)


def recording(bench: Bench) -> Iterator[Row]:
    row = Row("Recording one of PyTorch's operators", Figure(), target=Target("at most", 40e-6))
    return _measured(bench, bench.server, [(row, _operator)])


def _bert(bench: Bench, dropout: float) -> Model:
    return StockBert(bench.sizes, dropout)


def _resnet(bench: Bench) -> Model:
    return bench.exports.model("resnet")


def _gpt2(bench: Bench) -> Model:
    return Gpt2(bench.sizes)


def _measured(
    bench: Bench, server: Server, pending: Sequence[tuple[Row, Measure]]
) -> Iterator[Row]:
    """Give each row our figure, which a child measures."""
    measures = [measure for _, measure in pending]
    with Child(_on_the_device, measures, bench.options, server.address, server.token) as child:
        for row, _ in pending:
            # The child keeps to the time limit itself, so this one ends only a child that hangs.
            with attempt(2 * bench.options.timeout) as row.ours:
                row.ours = child.receive()
                child.resume()
            yield row


def _on_the_device(
    measures: Sequence[Measure], options: Options, address: str, token: str
) -> Iterator[Figure]:
    import outboard.torch

    with ob.connect(address, token, reconnect=0) as client, Bench(options) as bench:
        outboard.torch.use(client.workspace("torch"))
        for measure in measures:
            with bench.attempt() as figure:
                measure(bench, figure)
            gc.collect()  # This frees the model on the server too.
            yield figure


def _step(
    make_model: MakeModel,
    precision: Precision,
    agreement: Agreement,
    how: str,
    bench: Bench,
    figure: Figure,
) -> None:
    import outboard.torch

    model = make_model(bench)
    step = pytorch.step_on_tensors(model, "outboard", precision)
    if how == "function":
        step = outboard.torch.function(step)
    step = pytorch.with_copies(step, "outboard")
    agreement.check(step, figure)
    figure.value = bench.call_seconds(step, model.training_batches())


def _operator(bench: Bench, figure: Figure) -> None:
    """All the CPU time that the client spends on a warm step, divided among its operators.

    The model has BERT-base's operators, and is narrow so that the server soon answers.
    """
    model = StockBert(bench.sizes._replace(bert_width=128, vocabulary=100, tokens=16), 0.1)
    step = pytorch.training_step(model, "outboard", FLOAT32)
    call = partial(step, *model.training_batches()[0])
    call()  # The first step also makes the optimizer's state.
    with _Counter() as counter:
        call()
    seconds = timing.median_seconds(call, bench.options.seconds, clock=time.process_time)
    figure.value, figure.notes["operators"] = seconds / counter.operators, counter.operators


class _Counter(TorchDispatchMode):
    """Counts the operators that reach the device, and so leaves out the optimizer's counters."""

    operators = 0

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.operators += any(kind is not torch.Tensor for kind in types)
        return operator(*args, **(kwargs or {}))
