"""One plan serves many lengths, and gives each exactly what a plan of its own would."""

import collections

import numpy as np
import pytest

import outboard as ob
from outboard_kernels.cuda import templates
from outboard_kernels.cuda.backend import CudaBackend
from outboard_kernels.cuda.compiling.compiler import Compiler
from outboard_kernels.cuda.driver import Engine as LibraryEngine
from outboard_kernels.cuda.trial import Trial
from outboard_server.execution import plan_cache
from outboard_server.execution.quotas.budget import Kind
from support import host_gpu
from support.engine import Engine, blob
from support.graphs import block, constant, op

F32 = np.float32


class IdleDriver(host_gpu.HostDriver):
    """Plans as usual, but compiles and computes nothing, so that any length is quick."""

    def __init__(self):
        super().__init__()
        self.compiler = Compiler(host_gpu.WORKER)
        self.compiler.compile = self._compile
        self.sources = set()

    def _compile(self, sources, requester):
        self.sources.update(sources)
        return {source: source.encode() for source in sources}

    def allocate(self, nbytes):
        return super().allocate(0)

    def write(self, address, array):
        self.counts["bytes written"] += array.nbytes

    def read(self, address, array):
        array[...] = 0

    def copy(self, target, source, nbytes):
        pass

    def load(self, binary):
        return lambda *_: self._enqueue(lambda: None)

    def engines(self, problem):
        yield LibraryEngine(0, self.load(None))


@pytest.fixture
def calls(monkeypatch):
    """Counts the plannings, and the trials of cuDNN's engines."""
    counts = collections.Counter()
    for owner, name in ((Compiler, "plan"), (Trial, "mistake")):
        method = getattr(owner, name)
        counted = lambda *a, name=name, method=method: counts.update([name]) or method(*a)  # noqa: E731
        monkeypatch.setattr(owner, name, counted)
    return counts


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(F32)


def decoder(x, keys):
    """Two layers for one token, of which only the attention depends on the length."""
    keys = ob.concatenate([keys, x[:, :, None]], 2)
    for _ in range(2):
        x = x + ob.attention(x[:, :, None], keys, keys)[:, :, 0]
        for _ in range(3):
            x = ob.layer_norm(x @ ob.asarray(noise(16, 16)))
    return x, keys


def training_step(x):
    w = blob("w")
    y = ob.layer_norm(x + ob.attention(x @ w, x, x, causal=True))
    loss = (y * y).mean()
    blob("w", w - 0.1 * ob.grad(loss, w))
    return loss


def recurrence(x):
    state, rows = ob.scan(lambda h, row: (ob.tanh(h @ blob("w") + row), h), x[0], x)
    return ob.grad(state.sum() + rows.sum(), x)


def with_weights(backend):
    engine = Engine(backend)
    engine.feed("w", noise(16, 16))
    return engine


PROGRAMS = {
    "decoder": (decoder, lambda n: [noise(1, 2, 16), noise(1, 2, n, 16)]),
    "training": (training_step, lambda n: [noise(1, 2, n, 16)]),
    "loop of a varying count": (recurrence, lambda n: [noise(n, 2, 16)]),
    "loop on a varying batch": (recurrence, lambda n: [noise(3, n, 16)]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_new_length_gets_the_bits_of_a_plan_of_its_own(driver, calls, name):
    body, feeds = PROGRAMS[name]
    engine = with_weights(CudaBackend(driver))
    graph = engine.traced(body, *feeds(9))
    for n in (9, 21, 23):
        engine.run(graph, *feeds(n))
    for n in (24, 25, 37, 28, 24, 24):
        engine.feed("w", noise(16, 16))
        calls.clear()
        results = [*engine.run(graph, *feeds(n)), engine.fetch("w")]
        assert not calls["plan"]
        fresh = with_weights(CudaBackend(driver))
        expected = [*fresh.run(graph, *feeds(n)), fresh.fetch("w")]
        for ours, theirs in zip(results, expected, strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("name", PROGRAMS)
def test_plans_and_kernels_are_few_over_many_lengths(calls, name):
    body, feeds = PROGRAMS[name]
    engine = with_weights(CudaBackend(driver := IdleDriver()))
    graph = engine.traced(body, *feeds(9))
    for n in range(2, 2000, 23):
        engine.run(graph, *feeds(n))
    plans, kernels = calls["plan"], len(driver.sources)
    assert plans <= 12
    assert kernels <= 40


def test_a_growing_cache_enqueues_only_what_depends_on_its_length():
    body, feeds = PROGRAMS["decoder"]
    engine = Engine(CudaBackend(driver := IdleDriver()))
    graph = engine.traced(body, *feeds(9))
    engine.run(graph, *feeds(100))
    commands = driver.counts["launches"]
    for n in range(101, 110):
        engine.run(graph, *feeds(n))
    driver.counts.clear()
    for n in range(110, 120):
        engine.run(graph, *feeds(n))
    assert driver.counts["launches"] <= 10 * (commands - 12)
    assert driver.counts["graph launches"] >= 10 * 2
    assert driver.counts["captures"] == driver.counts["trims"] == 0
    # The constants stay on the device.
    assert driver.counts["bytes written"] == sum(
        x.nbytes for n in range(110, 120) for x in feeds(n)
    )


def test_a_templates_plans_are_charged_and_bounded(monkeypatch):
    monkeypatch.setattr(plan_cache, "_FILLED_BYTES", 0)
    monkeypatch.setattr(templates, "_PLANS_PER_TEMPLATE", 3)
    engine = Engine(CudaBackend(IdleDriver()))
    graph, charged = engine.traced(lambda x: ob.argsort(x), noise(9)), []
    for bits in range(3, 11):  # A sort has more rounds for each bit of its length.
        engine.run(graph, noise(2**bits + 3))
    for bits in (3, 4, 5, 6, 7, 8, 3, 4, 5):
        engine.run(graph, noise(2**bits + 5))
        charged.append(engine.account.memory.bytes_of(Kind.CACHED))
    assert charged[2] < charged[5]
    assert charged[2] == charged[8]
    engine.device.forget_plans()
    assert engine.account.memory.bytes_of(Kind.CACHED) == 0


def test_lengths_that_are_used_as_numbers_follow(driver, calls):
    nodes = [
        op("shape", "Shape", "x"),
        op("n", "Size", "x"),
        op("real", "Cast", "n", to=np.dtype("f4")),
        op("y", "Div", "x real"),
        constant("table", [10, 20]),
        op("shape", "Add", "shape table"),
    ]
    engine = Engine(CudaBackend(driver))
    for n in range(20, 30):
        y, shape = engine.run(block("x", nodes, "y shape"), x := noise(n, 3))
        np.testing.assert_array_equal(y, x / F32(3 * n))
        assert shape.tolist() == [n + 10, 23]
    assert calls["plan"] <= 3


def test_an_error_names_the_present_length_and_undoes_an_update(driver, calls):
    def body(rows, start, k):
        blob("cache", ob.dynamic_update_slice(blob("cache"), rows, start))
        return (blob("cache")[0] + rows)[k]

    engine = Engine(CudaBackend(driver))
    engine.feed("cache", np.zeros((64, 4), F32))
    graph = engine.traced(body, noise(9, 4), np.int64(0), np.int64(0))
    for n in (9, 10, 11):
        engine.run(graph, noise(n, 4), 0, 0)
    before = engine.fetch("cache").copy()
    calls.clear()
    with pytest.raises(ob.IndexOutOfRangeError, match=r"index 30 is out .* an axis of size 13$"):
        engine.run(graph, noise(13, 4), 0, 30)
    np.testing.assert_array_equal(engine.fetch("cache"), before)
    assert not calls["plan"]


@pytest.mark.parametrize("groups", [1, 2])  # The emulated cuDNN has no engine for groups.
def test_a_convolution_is_neither_planned_nor_tried_at_each_length(emulated, calls, groups):
    engine, w = Engine(CudaBackend(emulated)), noise(4, 6 // groups, 3)
    graph = engine.traced(lambda x, w: ob.conv(x, w, groups=groups), noise(1, 6, 9), w)
    for n in range(70, 100):
        x = noise(1, 6, n)
        np.testing.assert_allclose(engine.run(graph, x, w), Engine().run(graph, x, w), atol=1e-5)
    assert calls["plan"] <= 3 * groups
    assert calls["mistake"] <= 2
