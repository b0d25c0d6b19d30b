import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import outboard as ob
from support.graphs import block, constant, endless_loop, op, registered


def until_large(x, w):
    """The reference for GROW: the positive part of x, times w until its sum passes 20."""
    y, trips = x[x > 0], 0
    while y.sum() < 20:
        y, trips = y * w, trips + 1
    return y.sum(), trips


GROW = block(
    "x w",
    [
        constant("zero", 0, np.float32),
        constant("limit", 20, np.float32),
        op("mask", "Greater", "x zero"),
        op("y", "outboard.Index", "x mask", key=["tensor"]),
        op("total", "ReduceSum", "y", keepdims=0),
        op("small", "Less", "total limit"),
        op(
            "y",
            "Loop",
            "_ small y",
            body=block(
                "trip going carried",
                [
                    op("carried", "Mul", "carried w"),
                    op("total", "ReduceSum", "carried", keepdims=0),
                    op("going", "Less", "total limit"),
                ],
                "going carried",
            ),
        ),
        op("total", "ReduceSum", "y", keepdims=0),
        op("dx dw", "outboard.Gradient", "total _ x w"),
        op("dww", "outboard.Gradient", "dw _ w"),
    ],
    "total dx dw dww",
)


def test_gradients_cross_a_mask_and_a_data_dependent_loop(ws):
    grow = registered(ws, GROW)
    cases = [([1, -2, 3], 2.0), ([1, 2, 3], 1.5), ([30, -1, -1], 2.0), ([1, -2, 3], 1.02)]
    for x, w in cases * 2:  # The second round uses the first's cached plans.
        x = np.array(x, np.float64)
        total, trips = until_large(x, w)
        expected = [
            total,
            (x > 0) * w**trips,
            total * trips / w,
            total * trips * (trips - 1) / w**2,
        ]
        for got, want in zip(grow(x, w), expected, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-12)


def test_a_branch_not_taken_gives_zeros_and_assigns_nothing(ws):
    then_branch = block("", [op("y", "Log", "a"), op("@taken", "Identity", "y")], "y")
    else_branch = block("", [op("y", "Mul", "b b")], "y")
    nodes = [
        op("y", "If", "first", then_branch=then_branch, else_branch=else_branch),
        op("da db", "outboard.Gradient", "y _ a b"),
    ]
    choose = registered(ws, block("first a b", nodes, "da db"))
    assert choose(False, 0.0, 3.0) == [0, 6]
    assert ws.blobs() == {}
    assert choose(True, 4.0, 3.0) == [0.25, 0]
    assert choose(False, 0.0, 5.0) == [0, 10]
    assert ws.fetch("taken") == pytest.approx(np.log(4))


def test_one_graph_is_right_for_each_shape_fed_to_its_reshape(ws):
    nodes = [op("y", "Reshape", "x shape"), op("y", "Softmax", "y")]
    reshape = registered(ws, block("x shape", nodes, "y"))
    for shape in [(2, 6), (4, 3), (2, 6), (4, 3), (12, 1)]:
        (y,) = reshape(np.zeros(12), shape)
        np.testing.assert_allclose(y, np.full(shape, 1 / shape[1]), strict=True)


def test_a_request_names_values_so_copies_and_overwritten_names_are_distinct(ws):
    nodes = [
        constant("one", 1.0),
        constant("other_one", 1.0),
        op("copy", "Identity", "x"),
        op("y", "Mul", "x copy"),
        op("y", "Mul", "y y"),
        op("y", "Mul", "y one"),
        op("dx dcopy done dother", "outboard.Gradient", "y _ x copy one other_one"),
    ]
    assert registered(ws, block("x", nodes, "dx dcopy done dother"))(2.0) == [32, 16, 16, 0]


@pytest.mark.parametrize("late", [False, True])
def test_a_run_that_fails_after_assigning_leaves_the_blob_as_it_was(ws, late):
    ws.feed("w", np.ones(3, np.float32))

    @ws.function
    def step(index):
        ws["w"] += 1
        ws["created"] = ws["w"]
        return (ws["w"][ws["w"] > 0] if late else ws["w"])[index]

    for done in range(1, 4):  # On a GPU, the later runs replay a CUDA graph.
        with pytest.raises(ob.IndexOutOfRangeError, match="index 3 is out of range"):
            step([3])
        assert ("created" in ws) == (done > 1)
        np.testing.assert_array_equal(ws.fetch("w"), [done] * 3)
        step([2])


def test_an_endless_loop_ends_at_its_deadline_in_flat_memory(ws, server):
    ws.feed("count", 0)
    spin = registered(ws, endless_loop(), timeout=1.5)
    used = []
    for _ in range(2):
        with pytest.raises(ob.DeadlineError, match=r"within 1\.5 s"):
            spin()
        used.append(psutil.Process(server.process.pid).memory_info().rss)
    assert ws.fetch("count") == 0
    assert used[1] - used[0] < 4 << 20


@pytest.mark.parametrize("stop", ["close", "delete"])
def test_an_endless_loop_is_stopped_and_holds_up_only_its_workspace(ws, server, client, stop):
    ws.feed("count", 0)
    with ThreadPoolExecutor() as threads, ob.connect(server.address, server.token) as other:
        spinning = threads.submit(registered(other.workspace(ws.name), endless_loop()))
        time.sleep(0.5)
        assert client.workspace("bystander").function(lambda x: x + 1)(1.0) == 2
        with pytest.raises(ob.DeadlineError):
            ws.function(lambda: ws["count"], timeout=0.2)()
        other.close() if stop == "close" else client.delete_workspace(ws.name)
        error = spinning.exception()
    assert type(error) is (ob.CancelledError if stop == "close" else ob.WorkspaceNotFoundError)
    assert stop == "delete" or ws.fetch("count") == 0
