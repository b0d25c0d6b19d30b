import concurrent.futures

import numpy as np
import pytest

import outboard as ob
from support import servers

MB = 1 << 20


def megabytes(count, value=1):
    return np.full(count * MB // 4, value, np.float32)


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    options = "--device", "cpu", "--memory", "32MiB", "--quota", "100MiB", "--disk-quota", "80MiB"
    with servers.TeamServer(tmp_path_factory.mktemp("data"), *options) as server:
        yield server


@pytest.fixture
def client(team, request):
    with team.connect(f"user{abs(hash(request.node.name)) % 10**8}") as connected:
        yield connected


def test_workspaces_of_twice_the_devices_memory_all_work(client):
    def train(number):
        ws = client.workspace(f"w{number}")
        ws.feed("w", megabytes(8, number))

        @ws.function
        def step():
            ws["w"] += 1
            return ws["w"].mean()

        assert list(step.map([()] * 10)) == [number + done for done in range(1, 11)]
        return ws.fetch("w")[-1]

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        assert list(threads.map(train, range(8))) == list(range(10, 18))


def test_a_run_that_the_device_cannot_hold_is_refused(client):
    ws = client.workspace("w")
    ws.feed("w", megabytes(20))
    with pytest.raises(ob.OutOfMemoryError, match="the memory of cpu is 33,554,432"):
        ws.function(lambda: ws.__setitem__("w", ws["w"] + 1))()
    assert ws.function(lambda: ws["w"].max())() == 1


def test_a_quota_counts_uploads_runs_tensors_and_disk_and_only_its_users(client, team):
    ws = client.workspace("w")
    ws.feed("a", megabytes(70))
    with team.connect("bystander") as other:
        other.workspace("w").feed("a", megabytes(70))
    for too_much, message in [
        (lambda: ws.feed("b", np.broadcast_to(np.float32(0), 2**40)), "the upload .* memory quota"),
        (
            ws.function(lambda: ob.exp(ob.arange(10 * MB, dtype=np.int8)).astype("f4").sum()),
            "the run",
        ),
        (lambda: [ws.tensor(megabytes(8)) + 1 for _ in range(4)], "memory quota"),
        (
            ws.function(
                lambda: ob.conv(
                    ob.ones((1, 1, 6)), ob.ones((1, 1, 3)), padding="same", dilation=2**28
                )
            ),
            "the run .* memory quota",
        ),
        (lambda: ws.feed("b", megabytes(15)), "the data .* disk quota"),
        (ws.function(lambda: ws.__setitem__("b", ob.ones(3 * MB))), "the run .* disk quota"),
    ]:
        with pytest.raises(ob.QuotaError, match=message):
            too_much()
        ws.tensor(0)  # carries word of the dropped tensors
    assert list(ws.blobs()) == ["a"]
    ws.delete("a")
    ws.feed("b", megabytes(75))


def test_cached_graphs_give_way_to_data(client):
    ws = client.workspace("w")
    functions = [ws.function(lambda i, k=k: ob.take(megabytes(4, k), i)) for k in range(10)]
    assert [function(np.array(0)) for function in functions] == list(range(10))
    ws.feed("w", megabytes(70))
    assert [function(np.array(1)) for function in functions] == list(range(10))


def test_a_pipeline_of_large_batches_stays_within_the_quota(client):
    ws = client.workspace("w")
    ws.feed("w", megabytes(70))
    assert sum(ws.function(lambda x: x.max()).map([(megabytes(10),)] * 12)) == 12


def test_new_memory_never_shows_what_it_held(client, team):
    with team.connect("secretive") as other:
        other.workspace("w").function(lambda x: (x + 1).max())(megabytes(4, 7))
    ws = client.workspace("w")

    @ws.function
    def mostly_unwritten(x):
        images = ob.zeros((1, 1, 1000, 1000)) + x
        return ob.pad(x, (0, MB)), ob.grad(ob.max_pool(images, 1, 500).sum(), images)

    assert [np.count_nonzero(y) for y in mostly_unwritten(np.float32([1]))] == [1, 4]
