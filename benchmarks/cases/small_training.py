"""Training steps of the MLP and of LeNet, with momentum."""

import contextlib
from collections.abc import Iterator

from benchmarks import machine
from benchmarks.bench import Bench
from benchmarks.cases.training import Training
from benchmarks.figures import Row, Target
from benchmarks.models.small import LeNet, Mlp
from benchmarks.peers import pytorch, rpc
from benchmarks.precisions import FLOAT32, TF32


def on_the_device(bench: Bench) -> Iterator[Row]:
    def at_most(ratio: float) -> Target | None:
        return bench.gpu_target(Target("at most", ratio))

    with contextlib.ExitStack() as stack:
        worker = None
        if bench.has_peer("rpc"):
            worker = stack.enter_context(rpc.Worker(bench.options.timeout))
        for model in (Mlp(), LeNet()):
            for precision in bench.precisions(FLOAT32, TF32):
                training = Training(bench, model, precision, bench.device)
                eager = training.eager()
                mapped, single = training.ours(bench.server)
                yield training.row("map", mapped, "PyTorch eager", eager, at_most(0.7))
                yield training.row("one call", single, "PyTorch eager", eager, at_most(1.0))
                if worker:
                    remote = training.peer(worker.training_step)
                    yield training.row("one call", single, "PyTorch RPC", remote, at_most(0.7))
                yield from training.against_faster_modes(mapped)


def on_two_cores(bench: Bench) -> Iterator[Row]:
    """PyTorch has both cores to itself. Our client and our server share them."""
    target = Target("at most", 2.5)
    with machine.confined_to(2), pytorch.threads(2), bench.fresh_server("cpu") as server:
        for model in (Mlp(), LeNet()):
            training = Training(bench, model, FLOAT32, "cpu")
            eager = training.eager()
            for how, ours in zip(("map", "one call"), training.ours(server), strict=True):
                yield training.row(f"two cores, {how}", ours, "PyTorch eager", eager, target)
