"""Which calls share a run. The runtime is in this process, so that the tests decide what queues."""

import asyncio
import contextlib
import math
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import outboard as ob
from outboard_kernels.cuda.backend import CudaBackend
from outboard_protocol import graph
from outboard_server.compiler.decoding import decode_module
from outboard_server.execution.device import Devices
from outboard_server.execution.quotas.budget import Kind
from outboard_server.execution.scheduling import time_slices
from outboard_server.execution.scheduling.callers import Caller, Interrupt
from outboard_server.state.batching import batch, batcher, reading, sizes
from outboard_server.state.runtime import Runtime, Settings
from support import servers
from support.engine import Engine, blob
from support.host_gpu import HostDriver

WEIGHTS = np.random.default_rng(0).normal(size=(16, 8)).astype(np.float32)


class Serving(Engine):
    def __init__(self, backend=None, **settings):
        super().__init__(backend)
        self.runtime = Runtime(Devices([self.device]), Settings(**settings))
        self.batcher = self.runtime.batcher
        self.feed("w", WEIGHTS)

    def module(self, function, *feeds):
        return decode_module(*graph.encode(self.traced(function, *feeds)))

    async def call(self, module, feeds, interrupt=None):
        """Gives the first output, or the error."""
        with Caller(self.account, interrupt):
            try:
                answer = await self.batcher.call(self.workspace, module, list(feeds))
            except ob.Error as error:
                return error
            return answer.outputs.tensors[0]

    @contextlib.asynccontextmanager
    async def busy(self, *modules):
        """Calls queue within the block, as they do behind a run."""
        with Caller(self.account):
            async with contextlib.AsyncExitStack() as turns:
                for module in modules:
                    subject = self.workspace, "test", module.handle
                    await turns.enter_async_context(self.runtime.workers.exclusive(subject))
                yield
                await asyncio.sleep(0.005)

    def burst(self, module, *columns):
        """Gives the results of calls that have queued together, and counts their runs afresh."""

        async def burst():
            async with self.busy(module):
                rows = zip(*columns, strict=True)
                calls = [asyncio.create_task(self.call(module, map(np.array, r))) for r in rows]
            return await asyncio.gather(*calls)

        self.batcher.runs.clear()
        return asyncio.run(burst())

    def warm(self, function, *feeds):
        """Gives a module that has run once, as it must before its calls are batched."""
        module = self.module(function, *map(np.array, feeds))
        self.burst(module, *([feed] for feed in feeds))
        return module


@pytest.fixture(autouse=True)
def _patience(monkeypatch):
    """No count may depend on how busy the machine is."""
    monkeypatch.setattr(batch, "_COMPILING_SECONDS", math.inf)
    monkeypatch.setattr(sizes, "_OVERDUE_SECONDS", math.inf)
    monkeypatch.setattr(sizes, "_BATCH_SECONDS", 1e6)


class Clock:
    """It stands in for the module `time`."""

    ahead = 0

    def monotonic(self):
        return time.monotonic() + self.ahead


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(sizes, "time", clock := Clock())
    return clock


@pytest.fixture
def tried(monkeypatch):
    """Gives the size of each batch that is begun."""
    tried, mapped = [], batch.mapped
    monkeypatch.setattr(batch, "mapped", lambda module, n: tried.append(n) or mapped(module, n))
    return tried


@pytest.fixture
def cpu():
    return Serving()


@pytest.fixture
def driver():
    servers.need(shutil.which("g++"), "g++")
    return HostDriver()


@pytest.fixture(params=["cpu", "emulated"])
def serving(request):
    is_cpu = request.param == "cpu"
    return Serving(None if is_cpu else CudaBackend(request.getfixturevalue("driver")))


def rows(count, *shape):
    return np.random.default_rng(count).normal(size=(count, *shape)).astype(np.float32)


def product(x):
    return x @ blob("w")


def count_up(n):
    return ob.while_loop(lambda i: i < n, lambda i: i + 1, ob.zeros((), np.int64))


def test_a_batch_is_one_product_that_reads_the_weights_once(cpu):
    x = rows(32, 1, 16)
    results = cpu.burst(cpu.warm(product, x[0]), x)
    np.testing.assert_allclose(results, x @ WEIGHTS, atol=1e-5)
    assert cpu.batcher.runs == {32: 1}
    instructions = cpu.programs[-1].instructions
    (matmul,) = (each for each in instructions if each.primitive == "matmul")
    assert [instructions[k].spec.shape for k in matmul.operands] == [(32, 16), (16, 8)]


def test_a_model_that_mixes_its_rows_sees_only_its_own_call(serving):
    x = rows(7, 3, 16)
    x[2] = np.nan
    module = serving.warm(lambda x: product(x - x.mean(axis=0)) * x.shape[0], x[0])
    expected = (x - x.mean(axis=1, keepdims=True)) @ WEIGHTS * 3
    np.testing.assert_allclose(serving.burst(module, x), expected, atol=1e-4)
    assert serving.batcher.runs == {7: 1}


def test_few_sizes_are_compiled_however_many_calls_queue(cpu):
    module = cpu.warm(product, rows(1, 16)[0])
    for count in [*range(1, 20), 40, 200]:
        x = rows(count, 16)
        np.testing.assert_allclose(cpu.burst(module, x), x @ WEIGHTS, atol=1e-5)
    assert cpu.batcher.runs == {64: 3, 8: 1}
    assert len(cpu.programs) == len([1, 2, 4, 8, 16, 32, 64])


@pytest.mark.parametrize(("most", "runs"), [(1, {1: 13}), (6, {6: 2, 1: 1})])
def test_the_operator_caps_the_size(most, runs):
    serving, x = Serving(max_batch=most), rows(13, 16)
    results = serving.burst(serving.warm(product, x[0]), x)
    np.testing.assert_allclose(results, x @ WEIGHTS, atol=1e-5)
    assert serving.batcher.runs == runs


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        (lambda size: 0.001 * size, [1, 64, 64, 64, 64]),
        (lambda size: 3.0 * size, [1, 8, 8, 8, 8]),  # It gains nothing from larger batches.
        (lambda size: 3.0, [1, 8, 64, 64, 64]),  # Its time goes to reading its weights.
        (lambda size: 3.0 if size == 1 else 12.0, [1, 8, 16, 32, 64]),
    ],
)
def test_the_batches_of_a_slow_model_grow_while_they_gain(monkeypatch, seconds, expected):
    monkeypatch.setattr(sizes, "_BATCH_SECONDS", 0.5)
    known, chosen = sizes.Sizes(), []
    for _ in expected:
        chosen.append(size := known.choose(100, 64, may_compile=True))
        known.note_success(size, seconds(size))
    assert chosen == expected


def test_waiting_for_the_device_does_not_count_as_a_runs_time(cpu, monkeypatch):
    clock, noted = Clock(), []
    monkeypatch.setattr(time_slices, "time", clock)
    monkeypatch.setattr(sizes.Sizes, "note_time", lambda _, size, seconds: noted.append(seconds))
    note_launch = reading.Reading.note_launch

    def lose_the_device(self, time_slice):
        note_launch(self, time_slice)
        with time_slice.set_aside():
            clock.ahead += 1000
        clock.ahead += 100

    monkeypatch.setattr(reading.Reading, "note_launch", lose_the_device)
    cpu.warm(product, rows(1, 16)[0])
    assert len(noted) == 1
    assert 100 <= noted[0] < 1000


def test_calls_with_other_specs_are_not_mixed(cpu):
    module = cpu.module(lambda x: x * 2, np.ones(2))
    feeds = [np.ones(2), np.ones(3), np.ones(2, np.int8)]
    cpu.burst(module, feeds)
    results = cpu.burst(module, feeds * 4)
    assert [(y.dtype, y.tolist()) for y in results] == [(x.dtype, [*x * 2]) for x in feeds] * 4
    assert cpu.batcher.runs == {4: 3}


def test_a_bad_call_gets_its_own_error_and_costs_the_others_no_run(serving):
    def look_up(i):
        ob.check(i != 5, "five is taken")
        return blob("w")[i]

    module, indices = serving.warm(look_up, 0), [1, 99, 2, 5, 3, -40, 4, 6]
    alone = [serving.burst(module, [i])[0] for i in indices]
    assert [type(y) for y in alone[1:6:2]] == [
        *(ob.IndexOutOfRangeError, ob.CheckError, ob.IndexOutOfRangeError)
    ]
    assert list(map(repr, serving.burst(module, indices))) == list(map(repr, alone))
    assert serving.batcher.runs == {8: 1}


def test_a_bad_call_is_found_by_halving_if_it_fails_within_a_loop(cpu):
    def total(indices):
        return ob.scan(lambda sum, i: (sum + blob("w")[i], None), ob.zeros(8), indices)[0]

    indices = np.arange(80).reshape(8, 10) % 16
    module, expected = cpu.warm(total, indices[0]), WEIGHTS[indices].sum(axis=1)
    indices[7, 3] = 16
    *good, bad = cpu.burst(module, indices)
    np.testing.assert_allclose(good, expected[:7], atol=1e-5)
    assert isinstance(bad, ob.IndexOutOfRangeError)
    assert cpu.batcher.runs == {4: 1, 2: 1, 1: 1}


def test_what_vmap_refuses_runs_alone_and_is_not_tried_again(cpu, tried):
    x = rows(6, 5)
    module = cpu.warm(lambda x: x[x > 0], x[0])
    for _ in range(3):
        assert [y.tolist() for y in cpu.burst(module, x)] == [row[row > 0].tolist() for row in x]
        assert cpu.batcher.runs == {1: 6}
    assert tried == [4]


def test_a_size_that_has_failed_is_tried_again_ever_more_rarely(cpu, tried, clock, monkeypatch):
    x = rows(2, 16)
    module = cpu.warm(product, x[0])
    with monkeypatch.context() as patch:
        patch.setattr(cpu.device.backend, "compile", lambda *_: 1 / 0)
        for count in (1, 2, 2, 3):
            np.testing.assert_allclose(cpu.burst(module, x), x @ WEIGHTS, atol=1e-5)
            assert len(tried) == count
            clock.ahead += sizes._FIRST_PAUSE
    clock.ahead += sizes._LONGEST_PAUSE
    cpu.burst(module, x)
    assert cpu.batcher.runs == {2: 1}


def test_calls_that_draw_run_alone_and_get_fresh_numbers(cpu):
    module = cpu.warm(lambda x: x + ob.random.normal((2,)), np.zeros(2, np.float32))
    results = cpu.burst(module, np.zeros((8, 2), np.float32))
    assert len({y.tobytes() for y in results}) == 8
    assert (len(cpu.programs), cpu.batcher.runs) == (1, {1: 8})


def test_a_call_cannot_assign(cpu):
    module = cpu.module(lambda x: blob("w", blob("w") + x), np.float32(1))
    results = cpu.burst(module, np.ones(3, np.float32))
    assert {type(error) for error in results} == {ob.PermissionDeniedError}
    np.testing.assert_array_equal(cpu.fetch("w"), WEIGHTS)


def test_a_batch_that_does_not_fit_is_split_and_leaves_nothing_charged(cpu, tried, clock):
    x = rows(16, 1000)
    module = cpu.warm(lambda x: ob.cumsum(x[:, None] * x, axis=1)[:, 0], x[0])
    memory = cpu.account.memory
    memory.limit = memory.used + 16 * 4 * 10**6
    np.testing.assert_allclose(cpu.burst(module, x), x * x[:, :1])
    assert 1 < max(cpu.batcher.runs) < 16
    assert memory.bytes_of(Kind.IN_TRANSIT) == memory.bytes_of(Kind.RUNNING) == 0

    tried.clear()
    cpu.burst(module, x)
    assert max(tried) == max(cpu.batcher.runs) < 16
    memory.limit += 10**9
    clock.ahead += sizes._FIRST_PAUSE
    cpu.burst(module, x)
    assert cpu.batcher.runs == {16: 1}


def test_calls_that_leave_the_queue_leave_the_others_alone(cpu):
    x = rows(6, 16)
    module = cpu.warm(product, x[0])

    async def scene():
        async with cpu.busy(module):
            dropped = asyncio.create_task(cpu.call(module, [x[0]]))
            others = [asyncio.create_task(cpu.call(module, [row])) for row in x[2:]]
            assert isinstance(await cpu.call(module, [x[1]], Interrupt(0.01)), ob.DeadlineError)
            dropped.cancel()
        return await asyncio.gather(*others)

    np.testing.assert_allclose(asyncio.run(scene()), x[2:] @ WEIGHTS, atol=1e-5)
    assert cpu.batcher.runs == {1: 1, 4: 1}
    assert not cpu.batcher.waiting


@pytest.mark.parametrize("most", [1, 64])
@pytest.mark.parametrize("draws", [False, True])
def test_an_endless_call_holds_up_neither_its_neighbours_nor_later_calls(monkeypatch, most, draws):
    monkeypatch.setattr(sizes, "_OVERDUE_SECONDS", 0.02)
    cpu = Serving(max_batch=most)
    module = cpu.warm(lambda n: (count_up(n), ob.random.normal(()) if draws else n), 1)

    async def scene():
        async with cpu.busy(module):
            calls = [asyncio.create_task(cpu.call(module, [np.array(n)])) for n in (3, 2**60, 4, 5)]
        endless = calls.pop(1)
        results = [*await asyncio.gather(*calls), await cpu.call(module, [np.array(6)])]
        assert not endless.done()
        return results

    assert asyncio.run(asyncio.wait_for(scene(), 120)) == [3, 4, 5, 6]


def test_endless_calls_take_few_threads_and_hold_up_no_other_model(cpu, monkeypatch):
    monkeypatch.setattr(sizes, "_OVERDUE_SECONDS", 0.02)
    monkeypatch.setattr(batcher, "_MAX_OVERDUE", 2)
    x = rows(1, 16)[0]
    module, other = cpu.module(count_up, np.array(1)), cpu.warm(product, x)

    async def scene():
        async with cpu.busy(module):
            calls = [asyncio.create_task(cpu.call(module, [np.array(2**60)])) for _ in range(6)]
        while cpu.runtime.workers._running < 3:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.3)
        np.testing.assert_allclose(await cpu.call(other, [x]), x @ WEIGHTS, atol=1e-5)
        assert cpu.runtime.workers._running == 3
        assert not any(call.done() for call in calls)

    asyncio.run(asyncio.wait_for(scene(), 120))


def test_calls_are_answered_while_their_batch_is_compiled(cpu, monkeypatch):
    x = rows(8, 16)
    module, compile, answered = (
        cpu.warm(product, x[0]),
        cpu.device.backend.compile,
        threading.Event(),
    )

    def slowly(program, requester):
        with requester.waiting():
            assert answered.wait(60)
        return compile(program, requester)

    async def scene():
        async with cpu.busy(module):
            calls = [asyncio.create_task(cpu.call(module, [row])) for row in x]
        results = await asyncio.gather(*calls)
        answered.set()
        await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()})
        return results

    with monkeypatch.context() as patch:
        patch.setattr(cpu.device.backend, "compile", slowly)
        patch.setattr(batch, "_COMPILING_SECONDS", 0)
        np.testing.assert_allclose(asyncio.run(scene()), x @ WEIGHTS, atol=1e-5)
    assert (cpu.batcher.runs, len(cpu.programs)) == ({1: 9}, 2)
    cpu.burst(module, x)
    assert (cpu.batcher.runs, len(cpu.programs)) == ({8: 1}, 2)


def test_few_batches_are_compiled_late_and_they_keep_their_workspace_loaded(cpu, monkeypatch):
    x, compile, answered = rows(4, 16), cpu.device.backend.compile, threading.Event()
    modules = [cpu.warm(lambda x, k=k: product(x) + k, x[0]) for k in range(6)]
    swapper = cpu.runtime.memory._swapper

    def slowly(program, requester):
        while not answered.is_set():
            with requester.waiting():
                answered.wait(0.01)
        return compile(program, requester)

    async def scene():
        async with cpu.busy(*modules):
            calls = [asyncio.create_task(cpu.call(each, [row])) for each in modules for row in x]
        results = await asyncio.gather(*calls)
        try:
            assert cpu.runtime.workers._running == batcher._MAX_LATE
            assert swapper.is_needed(cpu.workspace, cpu.account.host)
        finally:
            answered.set()
        await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()})
        assert not swapper.is_needed(cpu.workspace, cpu.account.host)
        return results

    monkeypatch.setattr(cpu.device.backend, "compile", slowly)
    monkeypatch.setattr(batch, "_COMPILING_SECONDS", 0)
    expected = np.concatenate([x @ WEIGHTS + k for k in range(6)])
    np.testing.assert_allclose(asyncio.run(scene()), expected, atol=1e-5)


@pytest.mark.parametrize("most", [1, 64])
def test_a_full_queue_refuses_further_calls(monkeypatch, most):
    monkeypatch.setattr(batcher, "MAX_WAITING", 8)
    serving, x = Serving(max_batch=most), rows(10, 16)
    results = serving.burst(serving.warm(product, x[0]), x)
    np.testing.assert_allclose(results[:8], x[:8] @ WEIGHTS, atol=1e-5)
    assert [error.status.name for error in results[8:]] == ["RESOURCE_EXHAUSTED"] * 2


def test_a_call_that_waits_for_the_gpu_lets_training_write_in_place(driver):
    serving, x = Serving(CudaBackend(driver)), rows(4, 16)
    module = serving.warm(product, x[0])
    weights, scheduler = serving.workspace.blob("w"), serving.device.scheduler
    with ThreadPoolExecutor(1) as pool:
        scheduler.acquire("trainer", lambda: None)
        served = pool.submit(serving.burst, module, x)
        while not scheduler.waiting():
            assert not served.done()
        assert not weights.is_shared
        scheduler.release("trainer", 0)
        served.result()

    def train_and_serve():
        serving.run(lambda: blob("w", blob("w") + 1).sum())
        results = serving.burst(module, x)
        np.testing.assert_allclose(results, x @ serving.fetch("w"), atol=1e-4)
        return driver.counts["captures"]

    captures = [train_and_serve() for _ in range(8)]
    assert captures[3] == captures[-1] > 0
    assert serving.workspace.blob("w") is weights
