"""Add a sample of the present snapshot format to formats/. Those that are there never change."""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import outboard as ob
from outboard_protocol.v1.graph_pb2 import Dtype
from outboard_server.state.storage.manifests import VERSION

sys.path.insert(0, str(Path(__file__).parents[1]))

from support import onnx_models
from support.servers import TeamServer


def fill(ws, scratch):
    for dtype in (name.removeprefix("DTYPE_").lower() for name in Dtype.keys()[1:]):
        ws.feed(dtype, np.arange(6).reshape(2, 3).astype(dtype))
    ws.feed("__metadata__", 1.5)
    ws.feed("empty/é", np.zeros((0, 2), np.float32))
    ws.load_onnx(onnx_models.save(onnx_models.dense(), scratch / "dense.onnx"), name="dense")

    @ws.function
    def draw(scale):
        return scale * np.arange(1, 4, dtype=np.float32) * ob.random.uniform((3,))

    draw.save("draw", np.float32(1))
    draw(np.float32(1))
    ws.checkpoint("early")
    next_draw = draw(np.float32(2))
    ws.restore("early")
    ws.feed("next draw", next_draw)
    ws.share("bo")


def train(ws, scratch):
    """A model with running statistics, half way through an optimizer's accumulation."""
    ones, zeros = np.ones(3, np.float32), np.zeros(3, np.float32)
    graph = "m (float[n, 3] x) => (y) { y = BatchNormalization(x, g, b, mean, var) }"
    file = onnx_models.parse(graph, g=ones, b=zeros, mean=zeros, var=ones)
    model = ws.load_onnx(onnx_models.save(file, scratch / "norm.onnx"), name="norm")
    ws.feed("shift", zeros.astype("bfloat16"))
    ws.feed("x", onnx_models.normal(8, 3))
    optimizer = ob.optim.Adam(ws, [*model.parameters, "shift"], lr=0.1, accumulate=2)

    @ws.function
    def step():
        loss = ob.mean((model(ws["x"], training=True)["y"] + ws["shift"] - 2) ** 2)
        optimizer.minimize(loss)
        return loss

    step.save("step")
    for _ in range(3):
        step()
    ws.checkpoint("stopped")
    next_losses = np.array([step() for _ in range(6)])
    ws.restore("stopped")
    ws.feed("next losses", next_losses)


def start_jobs(ws):
    ws.feed("count", 0)

    def count():
        ws["count"] = ws["count"] + 1

    ws.function(lambda: (count(), ws["count"])[1]).start(steps=3).wait()
    ws.function(count).start(steps=10**12, every=10**12)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, TeamServer(Path(scratch, "data")) as server:
        server.token("bo")
        client = server.connect("ada")
        fill(client.workspace("sample"), Path(scratch))
        train(client.workspace("training"), Path(scratch))
        start_jobs(client.workspace("jobs"))
        assert server.stop() == 0
        shutil.copytree(server.data / "workspaces", Path(__file__).parent / f"formats/{VERSION}")
