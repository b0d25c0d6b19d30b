"""Single rows through a model whose time goes to reading its weights, with batching and without."""

import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np

import outboard as ob
from benchmarks import timing
from benchmarks.bench import Bench
from benchmarks.figures import Figure, Row, Target
from benchmarks.server import Server
from outboard_protocol.kserve import inference_pb2, inference_pb2_grpc

_CALLERS = 32
_MATRICES = 4
_PASSES_ON_A_GPU = 32  # It reads the matrices too quickly for one pass to outweigh a call's cost.
_PEER = "--max-batch 1"

_Call = Callable[[], np.ndarray]


def batching(bench: Bench) -> Iterator[Row]:
    random, width = np.random.default_rng(0), bench.sizes.served_width
    matrices = list(random.standard_normal((_MATRICES, width, width), np.float32) / width**0.5)
    x = random.standard_normal((1, width), np.float32)
    layers = [*range(_MATRICES)] * (_PASSES_ON_A_GPU if bench.device == "cuda" else 1)
    expected = functools.reduce(lambda y, layer: np.tanh(y @ matrices[layer]), layers, x)
    with (
        Server(bench.device, bench.kernel_cache, options=_PEER.split()) as unbatched,
        _deployed(bench.server, matrices, layers, x) as ours,
        _deployed(unbatched, matrices, layers, x) as theirs,
    ):
        for way in ours:
            calls, seconds = [ours[way], theirs[way]], bench.options.seconds
            alone = [Figure(each) for each in timing.interleaved_seconds([*calls], 4 * seconds)]
            yield Row(f"One caller, {way}", alone[0], _PEER, alone[1], Target("at most", 1.1))
            batched, plain = (_crowded(call, seconds, expected) for call in calls)
            name = f"{_CALLERS} callers, {way}"
            yield Row(name, batched, _PEER, plain, Target("at least", 4), "steps/s")


@contextlib.contextmanager
def _deployed(
    server: Server, matrices: list[np.ndarray], layers: list[int], x: np.ndarray
) -> Iterator[dict[str, _Call]]:
    """Put the model on a server, and yield the ways to call it."""
    with server.workspace() as ws, grpc.insecure_channel(server.address) as channel:
        for number, matrix in enumerate(matrices):
            ws.feed(f"w{number}", matrix)

        @ws.function
        def model(x: ob.Tensor) -> ob.Tensor:
            for layer in layers:
                x = ob.tanh(x @ ws[f"w{layer}"])
            return x

        model.save("model", x)
        request = inference_pb2.ModelInferRequest(
            model_name=f"{ws.name}/model", raw_input_contents=[x.tobytes()]
        )
        request.inputs.add(name="x", datatype="FP32", shape=x.shape)
        infer = inference_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer

        def through_kserve() -> np.ndarray:
            answer = infer(request, metadata=[("authorization", f"Bearer {server.token}")])
            return np.frombuffer(answer.raw_output_contents[0], np.float32).reshape(x.shape)

        yield {"KServe": through_kserve, "SDK": lambda: model(x)}


def _crowded(call: _Call, seconds: float, expected: np.ndarray) -> Figure:
    """Return the rate of answers to callers who each call again as soon as they have one."""
    answers, enough = queue.SimpleQueue[np.ndarray | Exception](), threading.Event()

    def keep_calling() -> None:
        try:
            while not enough.is_set():
                answers.put(call())
        except Exception as error:
            answers.put(error)

    def next_answer() -> np.ndarray:
        if isinstance(answer := answers.get(), Exception):
            raise answer
        return answer

    with ThreadPoolExecutor(_CALLERS) as threads:
        try:
            for _ in range(_CALLERS):
                threads.submit(keep_calling)
            figure = Figure(1 / timing.median_seconds(next_answer, seconds, 2 * _CALLERS))
            figure.compare([next_answer()], [expected], 1e-3)
        finally:
            enough.set()
    return figure
