"""Updates in place under a quota that has no room for a copy, beside snapshots and readers."""

import concurrent.futures
import itertools

import numpy as np
import pytest

import outboard as ob
from support.graphs import block, constant, op, registered
from support.servers import TeamServer

F32 = np.float32
SHAPE = (2, 1 << 16, 16)  # 8 MiB in float32

_users = (f"user{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    with TeamServer(tmp_path_factory.mktemp("data")) as server:
        yield server


def workspace(team, quota_mib, shape, names="c", dtype=F32, user=None):
    user = user or next(_users)
    team.token(user, memory_quota=quota_mib << 20)
    ws = team.connect(user).workspace("w")
    for name in names:
        ws.feed(name, np.zeros(shape, dtype))
    return ws


ONES = np.ones((3, 16), F32)
IDS = [5, 9, 5]
# Each has the blobs that it updates, its other inputs, and its attributes.
ON_ROWS = {
    "ScatterElements": ("@c", [np.tile(np.c_[IDS], 16), ONES], {}),
    "ScatterElements mul": ("@c", [np.tile(np.c_[IDS], 16), ONES], {"reduction": "mul"}),
    "ScatterND": ("@c", [np.c_[IDS], ONES], {}),
    "ScatterND add": ("@c", [np.c_[IDS], ONES], {"reduction": "add"}),
    "ScatterND max": ("@c", [np.c_[IDS], ONES], {"reduction": "max"}),
    "caffe2.ScatterAssign": ("@c", [IDS, ONES], {}),
    "caffe2.ScatterWeightedSum": ("@c", [F32(0.5), IDS, ONES, F32(2)], {}),
    "caffe2.SparseAdagrad": ("@c @d", [IDS, ONES, F32(1)], {}),
    "caffe2.SparseAdagrad decayed": ("@c @d", [IDS, ONES, F32(1)], {"weight_decay": 0.5}),
    "caffe2.SparseAdam": ("@c @d @e", [IDS, ONES, F32(1), 0], {}),
}


@pytest.mark.parametrize("dtype", [F32, np.float16])
@pytest.mark.parametrize("case", ON_ROWS)
def test_an_operator_writes_only_its_rows(team, case, dtype):
    blobs, inputs, attributes = ON_ROWS[case]
    inputs = [x.astype(dtype) if x is ONES else x for x in inputs]
    names = " ".join(f"x{k}" for k in range(len(inputs)))
    graph = block(names, [op(blobs, case.split()[0], f"{blobs} {names}", **attributes)], "")
    blobs = blobs.replace("@", "").split()
    rows = (4 << 20) // (16 * np.dtype(dtype).itemsize)
    large, small = (workspace(team, 4 * len(blobs) + 2, (n, 16), blobs, dtype) for n in (rows, 10))
    for ws, _ in itertools.product((large, small), range(2)):
        registered(ws, graph)(*inputs)
    for name in blobs:
        np.testing.assert_array_equal(large.fetch(name)[:10], small.fetch(name))
        assert not large.fetch(name)[10:].any()


def test_tensor_scatter_and_momentum_write_only_their_parts(team):
    ws = workspace(team, 10, (2, 4, 1 << 14, 16))
    write = registered(ws, block("k at", [op("@c", "TensorScatter", "@c k at")], ""))
    write(np.ones((2, 4, 1, 16), F32), [3, 7])
    assert [np.unique(np.nonzero(part)[1]).tolist() for part in ws.fetch("c")] == [[3], [7]]

    ws = workspace(team, 10, (1 << 16, 16), "mw")
    update = op("step @m @w", "caffe2.SparseMomentumSGDUpdate", "g @m lr @w ids")
    registered(ws, block("g ids", [constant("lr", F32(1)), update], ""))(ONES, IDS)
    assert ws.fetch("w")[:10, 0].tolist() == [0, 0, 0, 0, 0, -2, 0, 0, 0, -1]


def writer(ws):
    @ws.function
    def write(pos):
        ws["c"][:, pos] = 1

    return write


def test_snapshots_see_each_update_and_need_none_of_the_quota(team):
    ws = workspace(team, 10, SHAPE, user="saver")
    write = writer(ws)
    for pos in range(3):
        write(np.int64(pos))
        ws.save()
        ws.fetch("c")
    team.kill()
    team.start()
    ws = team.connect("saver").workspace("w")
    writer(ws)(np.int64(3))  # The blob has come from the disk.
    ws.checkpoint("last")
    ws.delete("c")
    ws.restore("last")
    assert ws.fetch("c").sum() == 4 * 32


def test_a_held_tensor_a_fork_and_a_checkpoint_keep_their_values(team):
    ws = workspace(team, 10, (2, 9, 1))
    write = writer(ws)
    write(np.int64(0))
    held = ws["c"]
    write(np.int64(1))
    fork = ws.fork("fork")
    write(np.int64(2))
    ws.checkpoint("three")
    write(np.int64(3))
    write.profile(np.int64(4))
    ws.checkpoint("four")
    sums = [held.sum().item(), fork.fetch("c").sum()]
    for name in ("three", "four"):
        ws.restore(name)
        sums.append(ws.fetch("c").sum())
        write(np.int64(5))
    assert sums == [2, 4, 6, 8]


def test_a_step_that_times_out_leaves_the_blob_whole(team):
    ws = workspace(team, 200, SHAPE)

    @ws.function(timeout=0.5)
    def step(pos, x):
        ws["c"][:, pos] = 1
        x = x + ws["c"][0, pos, 0]
        for _ in range(200):
            x = ob.tanh(x @ x)
        return x

    with pytest.raises(ob.DeadlineError):
        step(np.int64(2), np.ones((2000, 2000), F32))
    assert not ws.fetch("c").any()


def test_readers_see_whole_steps_while_steps_write_and_fail(team):
    ws = workspace(team, 100, (2, 4096, 16))

    @ws.function
    def step(pos, is_valid):
        ws["c"][0, pos] += 1
        pause = ob.tanh(ws["c"]).sum()
        ws["c"][1, pos] += 1 + 0 * pause
        ob.check(is_valid | (ws["c"][1, pos, 0] < 0), "refused")

    reader = team.connect("reader")
    ws.share("reader")
    (path,) = reader.workspaces()
    shared = reader.workspace(path)
    read = shared.function(lambda: shared["c"][:, :9])

    def write():
        for number in range(60):
            step(np.int64(number % 8), np.True_)
            with pytest.raises(ob.CheckError):
                step(np.int64(8), np.False_)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        writing = pool.submit(write)
        while not writing.done():
            for first, second in (shared.fetch("c"), read()):
                np.testing.assert_array_equal(first, second)
                assert not first[8].any()
        writing.result()
    assert ws.fetch("c").sum() == 60 * 32
