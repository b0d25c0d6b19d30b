"""The CUDA back end: on the host's stand-in for a GPU, and on a real one if there is one."""

import collections

import numpy as np
import pytest

import outboard as ob
from outboard_kernels.backend import DeviceFailed, Requester
from outboard_kernels.cuda.backend import CudaBackend
from outboard_kernels.program import Instruction, Program, Spec
from support.engine import Engine
from support.graphs import block, constant, op
from support.table import ALL, I64

STEP = block(
    "x labels",
    [
        op("features", "Conv", "x @w"),
        constant("shape", [4, -1]),
        op("features", "Reshape", "features shape"),
        op("scores", "MatMul", "features @v"),
        op("loss", "SoftmaxCrossEntropyLoss", "scores labels"),
        op("dw dv", "outboard.Gradient", "loss _ @w @v"),
        op("@w", "Sub", "@w dw"),
        op("@v", "Sub", "@v dv"),
    ],
    "loss",
)


def count_launches(driver):
    """Counts what is launched outside a graph, and the graphs' own launches."""
    counts = collections.Counter()

    def counted(name, function):
        return lambda *arguments: counts.update([name]) or function(*arguments)

    load, engines, capture = driver.load, driver.engines, driver.capture
    driver.load = lambda binary: counted("kernel", load(binary))
    driver.engines = lambda problem: (
        engine._replace(launch=counted(problem.library, engine.launch))
        for engine in engines(problem)
    )
    driver.capture = counted("capture", lambda enqueue: counted("graph", capture(enqueue)))
    return counts


def test_a_warm_step_is_one_graph_launch_and_agrees_with_numpy(driver):
    counts = count_launches(driver)
    engines = Engine(CudaBackend(driver)), Engine()
    rng = np.random.default_rng(0)
    for number in range(8):
        if number in (0, 5):  # feeding again keeps the address, and so the graph
            for name, shape in {"w": (2, 1, 3, 3), "v": (18, 3)}.items():
                value = rng.normal(0, 0.1, shape).astype(np.float32)
                for engine in engines:
                    engine.feed(name, value.copy())
        batch = rng.normal(size=(4, 1, 5, 5)).astype(np.float32), rng.integers(3, size=4)
        counts.clear()
        on_gpu, on_cpu = (engine.run(STEP, *batch) for engine in engines)
        np.testing.assert_allclose(on_gpu, on_cpu, rtol=1e-3)
        assert number < 2 or counts == {"graph": 1}


def test_a_graph_is_not_replayed_on_memory_that_has_moved(driver):
    engine = Engine(CudaBackend(driver))
    double = block("", [op("@x", "Add", "@x @x")], "@x")
    for size in (10, 300_000, 10):  # the larger one also moves the arena
        engine.feed("x", np.ones(size, np.float32))
        engine.feed(f"other {size}", np.zeros(10, np.float32))
        for power in range(1, 5):
            np.testing.assert_array_equal(engine.run(double)[0], np.full(size, 2**power))


def run_primitive(driver, primitive, x, result, **params):
    feed = Instruction("feed", (), (("index", 0),), Spec(x.dtype, x.shape))
    program = Program((feed, Instruction(primitive, (0,), tuple(params.items()), result)), (), (1,))
    executable = CudaBackend(driver).compile(program, Requester())
    return executable.run([x], [], lambda: None)[1][0]


def test_random_bits_are_numpys_philox(driver):
    stream = np.uint64([2**64 - 1, 7, 2**63, 3])
    bits = run_primitive(driver, "random_bits", stream, Spec(stream.dtype, (1001,)), count=1001)
    philox = np.random.Philox(key=stream[:2], counter=np.uint64([0, 0, 2**63, 3]))
    np.testing.assert_array_equal(bits, philox.random_raw(1001))


@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_sorting_is_stable_with_nan_last(driver, dtype):
    rng = np.random.default_rng(0)
    for length in (1, 2, 37, 64):
        x = rng.integers(9, size=(2, length, 3)).astype(dtype)
        if dtype.kind not in "biu":
            x[x == 0] = np.nan
        order = run_primitive(driver, "argsort", x, Spec(I64, x.shape), axis=1)
        np.testing.assert_array_equal(order, np.argsort(x.astype(float), 1, kind="stable"))


def test_a_plan_that_cannot_be_captured_still_runs(driver, caplog):
    def refuse(enqueue):
        raise DeviceFailed("operation not permitted when stream is capturing")

    driver.capture, engine = refuse, Engine(CudaBackend(driver))
    engine.feed("x", np.ones(4, np.float32))
    doubled = [engine.run(block("", [op("@x", "Add", "@x @x")], "@x"))[0][0] for _ in range(4)]
    assert doubled == [2, 4, 8, 16]
    assert caplog.text.count("without a CUDA graph") == 1


def test_subnormal_numbers_are_not_flushed_to_zero(driver):
    x = np.float32([1e-40, 1e-20])
    results = Engine(CudaBackend(driver)).run(lambda x: (x == 0, x * x, x / 2), x)
    np.testing.assert_array_equal(results, [x == 0, x * x, x / 2])


def test_asking_for_a_missing_gpu_is_an_error_that_says_why(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(ob.DeviceError, match=r"no GPU can be used: \S+"):
        ob.embedded(device="cuda")


def test_a_copy_keeps_its_value_while_steps_go_on_in_place(driver):
    engine = Engine(CudaBackend(driver))
    double = block("", [op("@x", "Add", "@x @x")], "")
    engine.feed("x", np.ones(9, np.float32))
    copies = []
    for _ in range(3):
        for _ in range(3):
            engine.run(double)
        copies.append(engine.workspace.contents.copy().blobs["x"])
    engine.feed("x", np.zeros(9, np.float32))
    assert [copy.read()[0] for copy in copies] == [8, 64, 512]


def test_idle_blobs_move_to_the_host_and_come_back(driver):
    engine = Engine(CudaBackend(driver))
    budget = engine.device.memory.budget
    budget.limit = 4 * 40_000
    for name in "abcdef":
        engine.feed(name, np.ones(10_000, np.float32))
    for name in "abcdef" * 3:
        engine.run(block("", [op(f"@{name}", "Add", f"@{name} @{name}")], ""))
        assert 0 < budget.used <= budget.limit
    engine.device.backend.trim()
    assert {float(engine.fetch(name).mean()) for name in "abcdef"} == {8}
