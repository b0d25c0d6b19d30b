"""An update of a part of a blob is made in place, and nobody sees it before its commit."""

import tracemalloc

import numpy as np
import pytest

import outboard as ob
from outboard_kernels.cpu import movement
from outboard_server.execution.scheduling.callers import Caller, Stopping, current_caller
from support.engine import Engine, blob
from support.graphs import block, op

F32 = np.float32
START = np.arange(1 << 18, dtype=F32).reshape(-1, 64)


def written(*rows):
    expected = START.copy()
    expected[list(rows)] = -1
    return expected


def write(row):
    """Two writes, and a read of what they have written."""
    blob("cache", ob.scatter(ob.scatter(blob("cache"), row, -2), row, 1, "add"))
    return blob("cache")[row].sum()


@pytest.fixture
def engine():
    engine = Engine()
    engine.feed("cache", START.copy())
    return engine


def address(engine):
    return engine.fetch("cache").ctypes.data


def after_the_first_write(monkeypatch, event):
    scatter_into = movement.scatter_into

    def interrupted(*operands, **params):
        result = scatter_into(*operands, **params)
        monkeypatch.setattr(movement, "scatter_into", scatter_into)
        event()
        return result

    monkeypatch.setattr(movement, "scatter_into", interrupted)


def test_a_write_takes_no_memory_of_the_blobs_size(engine):
    before = address(engine)
    engine.run(write, 1)
    tracemalloc.start()
    (total,) = engine.run(write, 2)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (total, address(engine)) == (-64, before)
    assert peak < START.nbytes / 8
    np.testing.assert_array_equal(engine.fetch("cache"), written(1, 2))


def fail(error):
    raise error


def cancel():
    current_caller.get().interrupt.cancel(ob.CancelledError("stop"))


FAILURES = {
    "cancelled": (ob.CancelledError, lambda _: cancel()),
    "a kernel's fault": (ZeroDivisionError, lambda _: fail(ZeroDivisionError())),
    "refused at its commit": (Stopping, lambda e: setattr(e.workspace, "is_frozen", True)),
}


@pytest.mark.parametrize("case", FAILURES)
def test_a_run_that_fails_after_a_write_leaves_the_blob_whole(engine, monkeypatch, case):
    error, event = FAILURES[case]
    after_the_first_write(monkeypatch, lambda: event(engine))
    with pytest.raises(error):
        engine.run(write, 1)
    np.testing.assert_array_equal(engine.fetch("cache"), START)


def test_a_run_that_runs_out_of_memory_adds_once_when_it_tries_again(engine, monkeypatch):
    after_the_first_write(monkeypatch, lambda: fail(MemoryError()))
    engine.run(lambda row: blob("cache", ob.scatter(blob("cache"), row, 1, "add"))[0], [1, 1])
    np.testing.assert_array_equal(
        engine.fetch("cache")[:3] - START[:3], [[0], [2], [0]] * np.ones(64)
    )


def fetch(workspace):
    (array,) = workspace.fetch(["cache"])
    return lambda: array


def snapshot(workspace):
    image, lease = workspace.capture()
    current_caller.get().hold(lease)
    return image.contents.blobs["cache"].read


def fork(workspace):
    return workspace.contents.copy().blobs["cache"].read


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("when", ["before", "during"])
@pytest.mark.parametrize("look", [fetch, snapshot, fork])
def test_an_onlooker_sees_only_what_was_committed(engine, monkeypatch, look, when, fails):
    reads = []

    def begin():
        token = current_caller.set(onlooker)
        reads.append(look(engine.workspace))
        current_caller.reset(token)
        np.testing.assert_array_equal(reads[0](), START)

    def step(row, last):
        return write(row), blob("cache")[last]

    with Caller(engine.account) as onlooker:
        begin() if when == "before" else after_the_first_write(monkeypatch, begin)
        if fails:
            with pytest.raises(ob.IndexOutOfRangeError):
                engine.run(step, 1, 10**6)
        else:
            assert engine.run(step, 1, 0)[0] == -64
        engine.run(write, 2)
        np.testing.assert_array_equal(reads[0](), START)
    np.testing.assert_array_equal(engine.fetch("cache"), written(2) if fails else written(1, 2))


@pytest.mark.parametrize("look", [fetch, snapshot])
def test_an_onlooker_who_has_left_costs_no_copy(engine, look):
    before = address(engine)
    with Caller(engine.account):
        look(engine.workspace)
    engine.run(write, 1)
    assert address(engine) == before


@pytest.mark.parametrize("alias", [lambda x: x, lambda x: x.reshape(-1), lambda x: x.T.T])
def test_a_second_blob_and_a_result_keep_their_values(engine, alias):
    (result,) = engine.run(lambda: blob("twin", alias(blob("cache"))))
    engine.run(write, 1)
    engine.run(lambda: blob("twin", ob.scatter(blob("twin"), 0, 7))[0])
    np.testing.assert_array_equal(result, alias(START))
    np.testing.assert_array_equal(engine.fetch("twin")[1:], alias(START)[1:])
    np.testing.assert_array_equal(engine.fetch("cache"), written(1))


def test_a_result_of_the_updated_blob_keeps_its_value(engine):
    results = [engine.run(lambda row: (write(row), blob("cache")), row)[1] for row in (1, 2)]
    np.testing.assert_array_equal(results, [written(1), written(1, 2)])


def test_the_old_value_can_be_read_after_the_write(engine):
    def step(row):
        old = blob("cache")
        write(row)
        return old[1], old.sum(1)

    before = address(engine)
    row, sums = engine.run(step, 1)
    assert address(engine) == before
    np.testing.assert_array_equal(row, START[1])
    np.testing.assert_array_equal(sums, START.sum(1))


def test_old_and_new_values_can_meet(engine):
    def step(row):
        old = blob("cache")
        write(row)
        return blob("cache") - old

    np.testing.assert_array_equal(engine.run(step, 1)[0], written(1) - START)


def test_a_failed_write_is_undone_where_it_was_made_although_its_indices_have_changed(engine):
    graph = block(
        "rows zero three last",
        [
            op("first", "Slice", "@places zero three"),
            op("@cache", "caffe2.ScatterAssign", "@cache first rows"),
            op("@places", "ScatterElements", "@places zero three"),
            op("place", "Gather", "@places last"),
        ],
        "place",
    )
    engine.feed("places", np.arange(100))
    with pytest.raises(ob.IndexOutOfRangeError):
        engine.run(graph, np.zeros((3, 64), F32), [0], [3], 100)
    np.testing.assert_array_equal(engine.fetch("cache"), START)
    np.testing.assert_array_equal(engine.fetch("places"), np.arange(100))


@pytest.mark.parametrize("kind", ["read-only", "mapped", "a view", "still in use"])
def test_an_array_that_is_not_the_blobs_alone_is_left_as_it_is(engine, tmp_path, kind):
    np.save(path := tmp_path / "start.npy", START)
    source, data = START.copy(), START.tobytes()
    arrays = {
        "read-only": lambda: np.frombuffer(data, F32).reshape(START.shape),
        "mapped": lambda: np.load(path, mmap_mode="r+"),
        "a view": lambda: source[:],
        "still in use": lambda: source,
    }
    engine.feed("cache", arrays[kind]())
    engine.run(write, 1)
    np.testing.assert_array_equal(engine.fetch("cache"), written(1))
    assert data == source.tobytes() == np.load(path).tobytes()
