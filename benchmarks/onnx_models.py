"""Times warm inference at batch 1 beside ONNX Runtime: python benchmarks/onnx_models.py MODEL...

Images are 224 pixels square, and sequences 128 tokens long.
"""

import statistics
import sys
import time
from collections.abc import Callable

import numpy as np
import onnxruntime

import outboard as ob


def median_seconds(call: Callable[[], object]) -> float:
    time.sleep(1)  # for the other side's threads to stop spinning
    times = []
    for _ in range(23):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[3:])


def compare(ws: ob.Workspace, path: str) -> None:
    model, session = ws.load_onnx(path), onnxruntime.InferenceSession(path)
    image = np.random.default_rng(0).random((1, 3, 224, 224), np.float32)
    inputs = {
        port.name: image if "float" in port.type else np.ones((1, 128), np.int64)
        for port in session.get_inputs()
    }
    for ours, theirs in zip(model(**inputs).values(), session.run(None, inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3)
    seconds = median_seconds(lambda: model(**inputs))
    peer = median_seconds(lambda: session.run(None, inputs))
    print(
        f"{model.name}: {seconds * 1000:.0f} ms, ONNX Runtime {peer * 1000:.0f} ms, "
        f"ratio {seconds / peer:.2f}"
    )


if __name__ == "__main__":
    with ob.embedded(device="cpu") as client:
        for argument in sys.argv[1:]:
            compare(client.workspace("benchmark"), argument)
