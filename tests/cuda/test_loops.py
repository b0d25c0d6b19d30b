"""Loops on a GPU: what they launch, when they wait for it, and what a failure leaves behind."""

import ctypes

import numpy as np
import pytest

import outboard as ob
from outboard_kernels.backend import Requester
from outboard_kernels.cuda import plan, planner
from outboard_kernels.cuda.backend import CudaBackend
from support.engine import Engine, blob
from support.random_loops import RandomLoops, assert_same
from support.table import node

X = np.arange(300, dtype=np.float32).reshape(100, 3) % 7


def running_sums(x):
    return ob.scan(lambda total, row: (total + row, total + row), x[0] * 0, x)[1]


@pytest.fixture
def waits(emulated):
    """Each time that the host has waited for the GPU."""
    waits, synchronize = [], emulated.synchronize
    emulated.read = lambda address, array: ctypes.memmove(array.ctypes.data, address, array.nbytes)
    emulated.synchronize = lambda: waits.append(1) or synchronize()
    return waits


@pytest.mark.parametrize("seed", range(2, 8))
def test_random_loops_give_the_same_optimised_plain_and_on_the_cpu(driver, seed):
    program = RandomLoops(seed)
    backends = CudaBackend(driver), CudaBackend(driver, optimize=False), None
    fused, plain, on_cpu = (program.results_on(Engine(backend), runs=3) for backend in backends)
    assert_same(fused, plain)
    assert_same(fused, on_cpu)


def test_a_scan_and_its_gradient_are_one_launch_and_one_wait(emulated, waits):
    def gradient(x):
        return ob.grad(running_sums(x).sum(), x)

    engine = Engine(CudaBackend(emulated))
    for _ in range(3):
        emulated.counts.clear()
        waits.clear()
        (got,) = engine.run(gradient, X)
    np.testing.assert_array_equal(got, np.broadcast_to(np.arange(100, 0, -1)[:, None], X.shape))
    assert (emulated.counts, len(waits)) == ({"graph launches": 1}, 1)


def test_a_long_scan_pauses_between_submissions_of_trips(emulated, waits, monkeypatch):
    monkeypatch.setattr(plan, "_SECONDS_AT_ONCE", 1e-3)
    engine = Engine(CudaBackend(emulated))
    for _ in range(3):
        waits.clear()
        np.testing.assert_array_equal(engine.run(running_sums, X)[0], X.cumsum(0))
        assert 2 < len(waits) < 10


@pytest.mark.parametrize(
    ("trip", "shape"),
    [
        (lambda x: ob.attention(x, x, x), (1, 1, 1 << 16, 64)),
        (lambda x: ob.grad(ob.attention(x, x, x).sum(), x), (1, 1, 1 << 16, 64)),
        (lambda x: abs(x - x.T).sum(1, keepdims=True), (1 << 17, 1)),
    ],
)
def test_a_heavy_trip_that_writes_little_makes_its_loop_pause(trip, shape):
    assert loop_of(trip, shape).trips_at_once < 5


def loop_of(trip, shape):
    """Plan a loop that is too heavy to run."""

    def refuse(program, _):
        raise LookupError(program)

    engine = Engine()
    engine.device.backend.compile = refuse
    with pytest.raises(LookupError) as caught:
        engine.run(
            lambda x: ob.scan(lambda y, _: (trip(y), None), x, length=99)[0],
            np.zeros(shape, np.float16),
        )
    commands = planner.plan(*caught.value.args).commands
    return next(command for command in commands if isinstance(command, plan.Repeat))


def test_a_trip_counts_the_packed_matrix_that_it_reads():
    product = node("microsoft.MatMulNBits", K=8192, N=8192, block_size=256)
    codes, scales = np.zeros((8192, 32, 128), np.uint8), np.ones(8192 * 32, np.float16)
    loop = loop_of(lambda x: product(x, codes, scales), (1, 8192))
    assert loop.seconds > codes.nbytes / 1e12 + 1e-5 * (1 + len(loop.body.commands))


def test_others_may_use_the_gpu_between_trips(driver):
    backend = CudaBackend(driver)
    engine, other = Engine(backend), Engine(backend)
    engine.run(lambda x: ob.while_loop(lambda y: y.max() < 9, lambda y: y + ob.sign(x), x), X)
    executable, pauses = backend.compile(engine.programs[0], Requester()), []

    def run_another():
        pauses.append(other.run(lambda x: ob.exp(x) @ x.T, X))

    _, (y, _) = executable.run([X], [], run_another)
    np.testing.assert_array_equal(y, X + 3 * np.sign(X))
    assert len(pauses) > 3


@pytest.mark.parametrize("is_counted", [True, False])
def test_a_guard_that_fails_on_a_trip_leaves_every_blob_whole(driver, is_counted):
    def step(start):
        def body(index):
            blob("sum", blob("sum") + blob("table")[index])
            return index + 1

        blob("table", ob.dynamic_update_slice(blob("table"), blob("table")[:1] + 1, 0))
        if is_counted:
            ob.scan(lambda index, _: (body(index), None), start, length=2)
        else:  # A failed guard yields 0, which must not make this loop endless.
            ob.while_loop(lambda index: (index < start + 2) | (start > 0), body, start)
        return ()

    engine = Engine(CudaBackend(driver))
    engine.feed_together({"sum": np.zeros(3, np.float32), "table": X.copy()})
    for done in (1, 2, 3):
        engine.run(step, 0)
        before = [engine.fetch("sum"), engine.fetch("table")]
        np.testing.assert_array_equal(before[0], done * (X[0] + X[1]) + done * (done + 1) / 2)
        with pytest.raises(ob.IndexOutOfRangeError, match="index 100 "):
            engine.run(step, 99)
        np.testing.assert_equal([engine.fetch("sum"), engine.fetch("table")], before)
