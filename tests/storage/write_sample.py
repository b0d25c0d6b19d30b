"""Add a sample of the present snapshot format to formats/. Those that are there never change."""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import outboard as ob
from outboard.v1.graph_pb2 import Dtype
from outboard_server.storage.manifests import VERSION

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
        start_jobs(client.workspace("jobs"))
        assert server.stop() == 0
        shutil.copytree(server.data / "workspaces", Path(__file__).parent / f"formats/{VERSION}")
