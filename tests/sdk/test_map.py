import gc
import itertools
import signal
import threading
import weakref

import numpy as np
import pytest

import outboard as ob


@pytest.fixture
def add(ws):
    """Adds the entries of a table of ten ones to a total."""
    ws.feed("total", 0)

    @ws.function
    def add(indices):
        ws["total"] += ob.ones(10, np.int64)[indices].sum()
        return ws["total"]

    return add


def ones(count=None):
    return itertools.islice(itertools.repeat(([0],)), count)


def test_results_come_in_order_across_signatures(add):
    sizes = [1, 1, 2, 3, 3, 1] * 20
    steps = add.map(([0] * size,) for size in sizes)
    assert list(steps) == list(itertools.accumulate(sizes))
    assert steps.committed == len(sizes)
    assert list(add.map([])) == []


def test_steps_are_in_flight_together_and_bounded(add):
    taken = []
    with add.map(taken.append(1) or batch for batch in ones()) as steps:
        for done in range(1, 100):
            assert next(steps) == done
            assert 8 <= len(taken) - done <= 33


def test_large_batches_are_bounded_in_bytes(ws):
    taken = []
    batches = (taken.append(1) or (np.ones(40 << 20, np.uint8),) for _ in range(6))
    for done, _ in enumerate(ws.function(lambda x: x[0]).map(batches)):
        assert len(taken) - done <= 2


def test_arguments_and_results_of_every_size_keep_their_order(ws):
    sizes = np.random.default_rng(0).choice([0, 1, 20_000, 200_000, 600_000], 120)
    batches = [np.arange(size, dtype=np.int32) + k for k, size in enumerate(sizes)]
    for batch, result in zip(batches, ws.function(lambda x: -x).map(batches), strict=True):
        np.testing.assert_array_equal(result, -batch)


def test_steps_with_very_many_arguments_do_not_overfill_a_message(ws):
    batch = [np.ones((1,) * 16, np.uint8)] * 7000  # whose specs take 150 KB
    first = ws.function(lambda *arrays: arrays[0].sum())
    assert list(first.map([batch] * 40)) == [1] * 40


def test_a_step_runs_while_the_source_waits_for_it(ws, add):
    def batches():
        for done in range(20):
            while ws.fetch("total") < done:
                pass
            yield ([0],)

    assert list(add.map(batches())) == list(range(1, 21))


def test_a_source_may_reuse_its_arrays(ws):
    def batches(buffer=np.zeros(1000)):  # noqa: B008
        for value in range(100):
            buffer[:] = value
            yield (buffer,)

    assert list(ws.function(lambda x: x.mean()).map(batches())) == list(range(100))


def test_a_failed_step_is_named_and_later_ones_are_dropped(ws, add):
    steps = add.map([*ones(5), ([10],), *ones(20)])
    seen = []
    with pytest.raises(ob.IndexOutOfRangeError, match=r"^step 5: .*index 10 is out of range"):
        seen.extend(steps)
    assert seen == [1, 2, 3, 4, 5]
    assert steps.committed == ws.fetch("total") == 5
    assert add([0]) == 6


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [(lambda: 1 / 0, ZeroDivisionError, "division"), (lambda: ({1},), ob.DtypeError, "^step 3")],
)
def test_steps_before_a_bad_batch_still_run(ws, add, bad, error, message):
    def batches():
        yield from ones(3)
        yield bad()

    seen = []
    with pytest.raises(error, match=message):
        seen.extend(add.map(batches()))
    assert seen == [1, 2, 3]
    assert ws.fetch("total") == 3


def test_leaving_the_loop_cancels_the_rest_and_tells_how_many_committed(ws, add):
    steps = add.map(ones())
    for total in steps:
        if total == 3:
            break
    assert 3 <= steps.committed == ws.fetch("total") <= 35
    assert add([0]) == steps.committed + 1


@pytest.mark.parametrize("seconds", [0.05, 0.07, 0.11, 0.13, 0.3])
def test_ctrl_c_leaves_the_count_exact(ws, add, request, seconds):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # it may be "ignore"
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    add([0])
    steps = add.map(ones())
    threading.Timer(seconds, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        list(steps)
    assert ws.fetch("total") == 1 + steps.committed


def test_a_blob_that_changes_shape_midway_is_traced_again(ws):
    ws.feed("log", np.zeros(0, np.float32))

    @ws.function
    def append(value):
        ws["log"] = ob.concatenate([ws["log"], value.reshape(1)])
        return len(ws["log"])

    assert list(append.map((float(value),) for value in range(12))) == list(range(1, 13))
    np.testing.assert_array_equal(ws.fetch("log"), range(12))


def test_an_abandoned_map_is_freed_even_if_its_source_refers_to_it(ws):
    class Trainer:
        def batches(self):
            while True:
                yield (np.ones(2),)

    trainer = Trainer()
    trainer.steps = ws.function(ob.exp).map(trainer.batches())
    next(trainer.steps)
    reference = weakref.ref(trainer)
    del trainer
    gc.collect()
    assert reference() is None
