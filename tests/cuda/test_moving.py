"""Moving a workspace between devices."""

import threading

import numpy as np
import pytest

import outboard as ob
from outboard_protocol import wire
from outboard_protocol.v1 import workspaces_pb2
from outboard_protocol.v1.workspaces_pb2_grpc import WorkspacesStub
from support.gpus import GpuServer
from support.meters import overview

SIZE = 1 << 18
DATA_BYTES = 4 * SIZE


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with GpuServer(tmp_path_factory.mktemp("moving") / "data") as server:
        yield server


@pytest.fixture
def ada(server):
    client = server.connect("ada")
    yield client
    for name in client.workspaces():
        client.delete_workspace(name)


def on_gpus(server):
    """Return how many times the data's size each GPU holds."""
    used = {device.name: device.memory_used for device in overview(server, "ada").devices}
    return [used[name] // DATA_BYTES for name in ("cuda:0", "cuda:1")]


def training(client, name):
    ws = client.workspace(name, device="cuda:0")
    ws.feed("data", np.ones(SIZE, np.float32))
    ws.feed("w", np.float32(0))
    ws.seed(7)

    @ws.function
    def step():
        ws["w"] += ws["data"].max() + ob.random.uniform(())
        return ws["w"]

    return ws, step


def test_results_go_on_and_the_old_gpu_is_left_empty(server, ada):
    _, unmoved = training(ada, "unmoved")
    expected = [unmoved() for _ in range(4)]
    ada.delete_workspace("unmoved")

    ws, step = training(ada, "moved")
    held = ws["data"] + 1
    results = [step()]
    assert (held.max().item(), on_gpus(server)[1]) == (2, 0)
    for device in "cuda:1", "cpu", "cuda:0":
        ws.move(device)
        assert (ws.device, on_gpus(server)) == (device, [0, 0])
        results.append(step())
        assert held.max().item() == 2
    assert results == expected


def test_what_a_fork_shares_stays_for_those_who_stay(server, ada):
    base, step = training(ada, "base")
    fork = base.fork("fork", device="cuda:0")
    read = fork.function(lambda: fork["data"].max())
    step(), read()
    fork.move("cuda:1")
    assert (read(), on_gpus(server)) == (1, [1, 1])
    fork.move("cuda:0")
    assert (read(), on_gpus(server)) == (1, [1, 0])
    fork.move("cuda:1")
    read()
    ada.delete_workspace("fork")
    assert on_gpus(server) == [1, 0]


def test_a_job_steps_and_readers_go_on_through_moves(server, ada):
    ws, step = training(ada, "unmoved")
    expected = step.start(steps=60).wait().results()
    ws, step = training(ada, "moved")
    ws.feed("count", np.float32(0))
    bob = server.connect("bob")
    ws.share("bob")
    theirs, is_done, seen, counts = bob.workspace("ada/moved"), threading.Event(), [], []
    read = theirs.function(lambda: theirs["data"].max())

    @ws.function
    def count():
        ws["count"] += 1
        return ws["count"]

    def repeat(function, results):
        while not is_done.is_set():
            results.append(function().item())

    threads = [threading.Thread(target=repeat, args=a) for a in ((read, seen), (count, counts))]
    job = step.start(steps=60)
    for thread in threads:
        thread.start()
    try:
        for device in ["cuda:1", "cuda:0", "cpu"] * 3:
            ws.move(device)
        np.testing.assert_array_equal(job.wait().results(), expected)
    finally:
        is_done.set()
        for thread in threads:
            thread.join()
    assert set(seen) == {1}
    assert counts == list(range(1, len(counts) + 1))


def test_a_bad_move_changes_nothing(server, ada):
    ws, _ = training(ada, "stays")
    bob = server.connect("bob")
    ws.share("bob")
    with pytest.raises(ob.PermissionDeniedError):
        bob.workspace("ada/stays").move("cuda:1")
    with pytest.raises(ob.DeviceError, match="no 'cuda:2', only cpu, cuda:0, cuda:1"):
        ws.move("cuda:2")
    with pytest.raises(ob.InvalidArgumentError, match="a device is a name"):
        ws.move(None)
    assert ws.device == "cuda:0"


def test_a_move_outlasts_a_crash_and_its_retry_does_nothing(server, ada):
    def send_the_same_move(remote):
        request = workspaces_pb2.MoveRequest(device="cuda:1")
        metadata = (*remote.metadata, (wire.CALL_KEY, "sequence.1"))
        with remote.attempting(WorkspacesStub, "Move", request, metadata) as call:
            call.result()

    ws, _ = training(ada, "moved")
    send_the_same_move(ws._remote)
    assert ws.device == "cuda:1"
    ws.move("cpu")
    server.kill()
    server.start()
    send_the_same_move(ws._remote)
    assert ws.device == "cpu"
