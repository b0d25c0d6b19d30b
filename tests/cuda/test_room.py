"""Constants, kernels and trials on a GPU whose memory is full of idle tensors."""

import gc
import weakref

import numpy as np
import pytest

import outboard as ob
from outboard_kernels.cuda.backend import CudaBackend
from outboard_kernels.cuda.modules import Modules
from support.engine import Engine, blob

MIB = 1 << 20


def capped(driver, capacity):
    """Make the driver refuse what would take it past a capacity."""
    allocate, live = driver.allocate, weakref.WeakKeyDictionary()

    def allocate_within(nbytes):
        if sum(live.values()) + nbytes > capacity:
            raise MemoryError("out of memory")
        live[allocation := allocate(nbytes)] = nbytes
        return allocation

    driver.allocate = allocate_within
    return driver


def filled(driver, mebibytes, capacity=None):
    """An engine whose device is nearly full of blobs of 1 MiB."""
    engine = Engine(CudaBackend(capped(driver, (capacity or mebibytes) * MIB)), mebibytes * MIB)
    for number in range((capacity or mebibytes) - 1):
        engine.feed(f"idle {number}", np.full(MIB // 4, number, np.float32))
        engine.run(lambda name=f"idle {number}": blob(name)[0])
    return engine


def test_a_plans_constants_count_and_make_idle_tensors_leave(emulated):
    engine, table = filled(emulated, 12), np.arange(2 * MIB, dtype=np.float32)

    def look_up(i):
        return ob.take(table, i)

    assert engine.run(look_up, 77) == [77]
    assert 11 * MIB <= engine.device.memory.budget.used <= 12 * MIB
    # The constants leave in their turn, and come back.
    for number in range(11):
        assert engine.run(lambda name=f"idle {number}": blob(name)[0]) == [number]
    assert engine.run(look_up, 99) == [99]


@pytest.mark.parametrize("budget", [12, 1000], ids=["known", "taken by another program"])
def test_a_convolutions_trial_makes_room(emulated, budget):
    engine = filled(emulated, budget, capacity=12)
    x, w = np.ones((1, 2, 512, 512), np.float32), np.ones((1, 2, 1, 1), np.float32)
    assert engine.run(lambda x, w: ob.conv(x, w)[0, 0, 0, 0], x, w) == [2]
    if budget == 12:  # then no more leaves than must
        assert engine.device.memory.budget.used > 6 * MIB


@pytest.mark.parametrize("call", ["load", "engines", "gemm"])
def test_a_library_that_is_out_of_memory_gets_room_and_a_second_try(emulated, call):
    engine, works = filled(emulated, 4), getattr(emulated, call)

    def needs_room(*arguments):
        if engine.device.memory.budget.used > MIB:
            raise MemoryError("ALLOC_FAILED")
        return works(*arguments)

    setattr(emulated, call, needs_room)
    x = np.ones((1, 1, 2, 2), np.float32)
    assert engine.run(lambda x: (ob.conv(x, x) * (x @ x)).sum(), x) == [32]


def test_kernels_are_unloaded_only_under_the_lock_and_their_graphs_with_them(emulated):
    backend, load, unloads = CudaBackend(emulated), emulated.load, []
    context = backend._context
    context.modules = Modules(emulated, capacity=1)

    def watched(binary):
        launch, state = load(binary), {"is loaded": True}

        def unload():
            unloads.append(context._lock.locked())
            state["is loaded"] = False

        def kernel(*arguments):
            emulated._enqueue(lambda: state["is loaded"] or pytest.fail("it has been unloaded"))
            launch(*arguments)

        weakref.finalize(kernel, unload).atexit = False
        return kernel

    emulated.load, engine = watched, Engine(backend)
    for function, expected in [(ob.exp, 1), (ob.sin, 0), (ob.exp, 1)]:
        assert [engine.run(function, np.zeros(3))[0][0] for _ in range(4)] == [expected] * 4
    count = len(unloads)
    engine.device.free_all()
    gc.collect()
    assert unloads == [True] * count != []
    assert emulated.counts["graph launches"] == 6
