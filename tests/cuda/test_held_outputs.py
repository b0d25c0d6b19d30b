"""A step stays one CUDA graph although the outputs that it holds are new tensors each time."""

import collections
import json
import random

import numpy as np
import pytest

import outboard as ob
from outboard._src.transport.remote_graph import RemoteGraph, StepOptions
from outboard_protocol import graph
from support import servers
from support.graphs import block, op

CARRIED, HELD, STEPS = 6, 200, 30


@pytest.mark.parametrize("lag", [0, 1], ids=["released with the next step", "one step later"])
def test_steps_replay_whatever_the_order_of_releases(tmp_path, lag):
    names = [f"x{k}" for k in range(CARRIED)]
    nodes = [op(f"new_{x}", "Add", f"{x} one") for x in names]
    outputs = [f"new_{names[k % CARRIED]}" for k in range(CARRIED + HELD)]
    body = block(" ".join([*names, "one"]), nodes, " ".join(outputs))
    with (
        servers.scripted(servers.COUNTING_GPU, tmp_path / "counts") as server,
        ob.connect(server.address, server.token) as client,
    ):
        ws, rng, kept = client.workspace("w"), random.Random(0), collections.deque()
        state = [ws.tensor(np.zeros(100 << k % 3, np.float32)) for k in range(CARRIED)]
        inputs = [*(x._held for x in state), np.ones((), np.float32)]
        step = RemoteGraph(ws._remote, lambda: graph.encode(body))
        for _ in range(STEPS):
            if len(kept) > lag:
                rng.shuffle(dropped := kept.popleft())
                dropped.clear()
            kept.append(ws._remote.session.new_tensors(HELD))
            step.run(inputs, StepOptions(carried=CARRIED), kept[-1])
        counts = json.loads((tmp_path / "counts").read_text())
        assert all((x.numpy() == STEPS).all() for x in state)
    assert counts["captures"] <= 1 + lag
    assert counts["graph launches"] >= STEPS - 2 * (1 + lag)
