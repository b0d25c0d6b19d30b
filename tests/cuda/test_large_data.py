"""Data sets that are larger than an emulated GPU, or that several of them read."""

import json

import numpy as np
import pytest

import outboard as ob
from support import servers
from support.small_gpus import KIB, SMALL_GPUS


@pytest.fixture(scope="module")
def gpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("gpus") / "counts"
    with servers.scripted(SMALL_GPUS, path) as server, ob.connect(*server[:2]) as client:
        yield client, path


@pytest.fixture
def workspace(gpus):
    client, _ = gpus
    yield lambda name, device="cuda:0": client.workspace(name, device=device)
    for name in client.workspaces():
        client.delete_workspace(name)


@pytest.fixture
def counted(gpus):
    """Gives what the GPUs do in one round of some steps, once those are warm."""

    def count(*steps):
        for _ in range(5):
            before = json.loads(gpus[1].read_text()) if gpus[1].exists() else {}
            for step in steps:
                step()
        after = json.loads(gpus[1].read_text())
        return {key: n - before.get(key, 0) for key, n in after.items() if n != before.get(key)}

    return count


def rows(kib):
    return np.random.default_rng(kib).integers(0, 256, (kib, 1, 32, 32), np.uint8)


def training(ws, data, kib=256):
    """A step that adds the sum of 8 images to some weights."""
    ws.feed("w", np.zeros(kib * KIB // 4, np.float32))

    @ws.function
    def step():
        ws["w"] = ws["w"] + data["images"][ob.random.integers(1000, shape=8)].astype("f4").sum()

    return step


def test_only_the_batch_of_a_data_set_that_is_too_large_goes_to_the_gpu(workspace, counted):
    data, ws = workspace("data"), workspace("model")
    data.feed("images", images := rows(8192))
    epochs = ob.data.Epochs(ws, "order", 8)
    step = ws.function(lambda: epochs.next(data["images"], ob.arange(8192)))
    for batch, numbers in (step(), step()):
        np.testing.assert_array_equal(batch, images[numbers], strict=True)
    assert ws.fetch("order/taken") == 16
    assert counted(step) == {"uploaded": 8 * KIB + 8 * 8, "graph launches": 2}  # rows and numbers
    profile = step.profile()
    assert (profile.device, profile.host_gather_bytes, profile.stretches) == ("cuda:0", 8 * KIB, 3)
    assert "The host gathers 8" in profile.table()


SELECTIONS = {
    "slice at an offset": lambda x, i: x[i : i + 4],
    "slice past the end": lambda x, i: x[i + 8185 : i + 8189],
    "constant slice": lambda x, i: x[100:300:50, 0, ::-1],
    "one row": lambda x, i: x[i],
    "windows of a flat view": lambda x, i: x.reshape(-1)[i + 999 * np.arange(3)[:, None] + [0, 1]],
    "rows of a part": lambda x, i: x[4000:][i + np.arange(3)],
    "rows that other rows name": lambda x, i: x[x[i, 0, 0, :3].astype(np.int64)],
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_each_way_to_take_rows_works(workspace, name):
    ws, select = workspace("model"), SELECTIONS[name]
    ws.feed("images", images := rows(8192))
    function = ws.function(lambda i: select(ws["images"], i))
    for i in np.int64([0, 5]):
        np.testing.assert_array_equal(function(i), select(images, i), strict=True)


def test_batches_of_many_sizes_and_wrong_positions(workspace):
    ws = workspace("model")
    ws.feed("images", images := rows(8192))
    take = ws.function(lambda positions: ws["images"][positions])
    for size in (2, 3, 5, 7):
        np.testing.assert_array_equal(take(np.arange(-size, 0)), images[-size:])
    with pytest.raises(ob.IndexOutOfRangeError, match="index 8192 is out of range"):
        take(np.int64([1, 8192]))


def test_a_loop_goes_through_all_of_it(workspace):
    ws = workspace("model")
    ws.feed("images", images := rows(4200))

    @ws.function
    def sums():
        x, each = ws["images"], lambda batch: batch[:, 0, 0, 0] + 1
        _, scanned = ob.scan(
            lambda _, batch: (None, each(batch)), None, x.reshape(7, 600, 1, 32, 32)
        )
        return ob.data.in_batches(each, x, batch_size=512), scanned.reshape(-1)

    np.testing.assert_array_equal(sums(), [images[:, 0, 0, 0] + 1] * 2)


def test_eager_operations_take_rows_too(workspace):
    data, ws = workspace("data", "cuda:1"), workspace("model")
    data.feed("images", images := rows(8192))
    np.testing.assert_array_equal(data["images"][ws.tensor([5, 1])].numpy(), images[[5, 1]])
    firsts = ob.data.in_batches(lambda x: x[:, 0, 0, 0], data["images"], batch_size=2048)
    np.testing.assert_array_equal(firsts.numpy(), images[:, 0, 0, 0])


def test_computing_on_all_of_it_is_refused_and_not_left_to_the_cpu(workspace):
    ws = workspace("model")
    ws.feed("images", rows(8192))
    with pytest.raises(ob.OutOfMemoryError, match="memory of cuda:0"):
        ws.function(lambda: ws["images"].max())()


def test_a_data_set_makes_way_for_a_step_that_needs_its_room(workspace, counted):
    ws = workspace("model")
    ws.feed("images", images := rows(2048))
    assert ws.function(lambda: ws["images"].max())() == images.max()  # Now it is on the GPU.
    assert counted(training(ws, ws, kib=1280))["uploaded"] == 8 * KIB


def test_data_sets_that_fit_only_one_at_a_time_push_no_weights_out(workspace, counted):
    steps = []
    for name in "abc":
        (ws := workspace(name)).feed("images", rows(1536))
        steps.append(training(ws, ws, kib=512))
    assert counted(*steps)["uploaded"] <= 3 * 8 * KIB


def test_devices_that_read_one_data_set_each_keep_it(workspace, counted):
    data = workspace("data")
    data.feed("images", rows(1024))
    steps = [training(workspace(name, name), data) for name in ("cuda:0", "cuda:1", "cpu")]
    assert counted(*steps, training(data, data)) == {"graph launches": 3}
