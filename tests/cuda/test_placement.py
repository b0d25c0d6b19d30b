"""Where forks go on a box with several GPUs."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import outboard as ob
from support.gpus import GpuServer

SIZE = 1 << 18


@pytest.fixture
def server(tmp_path):
    with GpuServer(tmp_path / "data") as server:
        yield server


def with_data(client, name="base", device="cuda:0"):
    ws = client.workspace(name, device=device)
    ws.feed("data", np.ones(SIZE, np.float32))
    ws.feed("w", np.float32(0))
    return ws


def trainer(ws):
    @ws.function
    def step(rate):
        ws["w"] += rate * ws["data"].mean()
        return ws["w"]

    return step


@pytest.mark.filterwarnings("ignore:.*assigns the blob 'w' too")
def test_forks_spread_evenly_before_any_job_and_then_avoid_running_jobs(server):
    client = server.connect("ada")
    base = with_data(client)
    assert Counter(base.fork(f"a{n}").device for n in range(8)) == {"cuda:0": 4, "cuda:1": 4}
    with ThreadPoolExecutor(8) as threads:
        devices = threads.map(lambda n: base.fork(f"b{n}").device, range(8))
        assert Counter(devices) == {"cuda:0": 4, "cuda:1": 4}
    for name in client.workspaces():
        if name != "base":
            client.delete_workspace(name)

    assert base.fork("emptier").device == "cuda:1"
    client.delete_workspace("emptier")
    busy = with_data(client, "busy", "cuda:1")
    base.feed("more", np.zeros(SIZE, np.float32))
    for _ in range(2):
        trainer(busy).start(1.0, steps=10**9, every=10**9)
    assert [base.fork(name).device for name in "cd"] == ["cuda:0", "cuda:0"]


def test_a_named_device_counts_and_the_cpu_is_inherited(server):
    client = server.connect("ada")
    on_cpu = with_data(client, device="cpu")
    assert on_cpu.fork("a").device == "cpu"
    assert on_cpu.fork("b", device="cuda:1").device == "cuda:1"
    with pytest.raises(ob.DeviceError, match="no 'cuda:2', only cpu, cuda:0, cuda:1"):
        on_cpu.fork("c", device="cuda:2")
    with pytest.raises(ob.InvalidArgumentError, match="a device is a name"):
        on_cpu.fork("c", device=1)
    assert client.workspaces() == ["a", "b", "base"]


def test_forks_on_different_devices_upload_what_they_share_once_each(server):
    base = with_data(server.connect("ada"))
    forks = [base.fork(name, device=name.replace("-", ":")) for name in ("cuda-1", "cpu")]
    steps = [trainer(ws) for ws in (base, *forks)]

    def take_turns():
        return [step(float(rate)) for rate, step in enumerate(steps, 1)]

    assert [take_turns() for _ in range(2)] == [[1, 2, 3], [2, 4, 6]]
    before = server.uploaded()
    assert [take_turns() for _ in range(5)][-1] == [7, 14, 21]
    assert server.uploaded() - before < SIZE
    assert before < 4 * 4 * SIZE


def test_a_reader_forks_from_a_checkpoint(server):
    base = with_data(server.connect("ada"))
    base.checkpoint("start")
    base.feed("w", np.float32(5))
    bob = server.connect("bob")
    base.share("bob")
    theirs = bob.workspace("ada/base")
    fork = theirs.fork("mine", checkpoint="start", device="cuda:1")
    assert (trainer(fork)(1.0), fork.device, fork.checkpoints()) == (1, "cuda:1", [])
    assert base.fetch("w") == 5
    with pytest.raises(ob.CheckpointNotFoundError, match="start"):
        theirs.fork("other", checkpoint="stat")


def test_a_placement_outlasts_a_restart_and_the_absence_of_its_gpu(server):
    base = with_data(server.connect("ada"))
    assert base.fork("fork").device == "cuda:1"
    for server.gpus, device in (1, "cuda:0"), (2, "cuda:1"):
        server.kill()
        server.start()
        fork = server.connect("ada").workspace("fork")
        trainer(fork)(1.0)
        fork.save()
        assert fork.device == device
    server.gpus = 0
    server.kill()
    server.start()
    with pytest.warns(RuntimeWarning, match="was put on 'cuda:1', but the server has no GPU now"):
        assert server.connect("ada").workspace("fork").fetch("w") == 2
