"""Reads, writes and gradients of a few rows do no work of their table's size, on either device."""

import numpy as np
import pytest

import outboard as ob
from outboard_kernels.cuda.backend import CudaBackend
from outboard_protocol.errors import DataDependentError
from outboard_server.compiler.operators import staging
from outboard_server.compiler.scope import Scope
from support.engine import Engine, blob

TABLE = np.random.default_rng(0).normal(size=(100_000, 3))
IDS = np.array([4, 7, 4, 2, 9, 7, 1])
ROW = np.array([0.5, -1, 2])
_NO_WORK = ("load", "reshape", "broadcast", "result", "scatter_in_place")


@pytest.fixture(params=["cpu", "gpu"])
def engine(request, driver):
    engine = Engine(CudaBackend(driver) if request.param == "gpu" else None)
    engine.feed("table", TABLE.copy())
    return engine


def passes_over_the_table(program):
    """Return what computes or copies a whole table, with how deep in loops it is."""
    found = []
    for i in program.instructions:
        if i.primitive == "loop":
            copied = i.results[: i.param("carried")]
            found += [
                (0, "copy") for k, x in enumerate(copied) if is_large(x) and k not in i.in_place
            ]
            found += [(depth + 1, what) for depth, what in passes_over_the_table(i.param("body"))]
        elif is_large(i.spec) and i.primitive not in _NO_WORK:
            found.append((0, i.primitive))
    return found


def is_large(spec):
    return spec.size >= TABLE.size // 2


class Python:
    """Control flow on arrays."""

    table = None
    cond = staticmethod(lambda holds, yes, no: yes() if holds else no())

    @staticmethod
    def over(xs, body, carry):
        for x in xs:
            carry = body(x, carry)
        return carry

    def read(self, index):
        return self.table[index].copy()

    def write(self, index, row):
        self.table[index] = row
        return row / 2 + self.read(index - 1) + self.read(index)


class Traced:
    cond = staticmethod(ob.cond)
    over = staticmethod(
        lambda xs, body, carry: ob.scan(lambda c, x: (body(x, c), None), carry, xs)[0]
    )

    def read(self, index):
        return blob("table")[index]

    def write(self, index, row):
        blob("table", ob.scatter(blob("table"), index, row))
        return row / 2 + self.read(index - 1) + self.read(index)


WRITES = {
    "if": lambda f, j, c: f.cond(j > 3, lambda: f.write(j, c), lambda: c + f.read(j)),
    "else": lambda f, j, c: f.cond(j > 3, lambda: c + f.read(j), lambda: f.write(j, c)),
    "both": lambda f, j, c: f.cond(j > 3, lambda: f.write(j, c), lambda: f.write(j + 1, -c)),
    "old row": lambda f, j, c: f.read(j) * f.cond(j > 3, lambda: f.write(j, c), lambda: c) / 9,
    "nested": lambda f, j, c: f.over(np.arange(2), lambda k, c: f.write(j + k, c), f.write(0, c)),
    "loop in a branch": lambda f, j, c: f.cond(j < 9, lambda: WRITES["nested"](f, j, c), lambda: c),
    "branch in a loop": lambda f, j, c: f.over(
        IDS[:2], lambda k, c: WRITES["both"](f, j - k, c), c
    ),
}


@pytest.mark.parametrize("case", WRITES)
def test_writes_in_branches_and_inner_loops_copy_the_table_once(engine, case):
    def step(f, ids, row):
        return f.over(ids, lambda j, c: WRITES[case](f, j, c), row)

    python = Python()
    python.table = TABLE.copy()
    graph = engine.traced(lambda ids, row: step(Traced(), ids, row), IDS, ROW)
    for ids in (IDS, IDS, IDS, IDS[:5], IDS[1:]):
        np.testing.assert_allclose(engine.run(graph, ids, ROW)[0], step(python, ids, ROW))
    assert passes_over_the_table(engine.programs[-1]) == [(0, "copy")]
    with pytest.raises(ob.IndexOutOfRangeError):
        engine.run(graph, [*IDS[1:], -200_000], ROW)
    np.testing.assert_allclose(engine.fetch("table"), python.table)


def test_an_inner_loop_spares_a_state_that_is_still_needed(engine):
    def trip(j, x):
        return x + Traced.over(IDS[:2], lambda k, y: ob.scatter(y, k, y[j] + x[k]), x)

    x = TABLE[:10].copy()
    (got,) = engine.run(lambda x: Traced.over(IDS, trip, x), x)
    for j in IDS:
        y = x.copy()
        for k in IDS[:2]:
            y[k] = y[j] + x[k]
        x = x + y
    np.testing.assert_allclose(got, x)


def unstaged(monkeypatch, step, *feeds):
    """Run trip by trip, where a loop's gradient is that of straight code."""

    def refuse(*_):
        raise DataDependentError("as if the body read a value")

    monkeypatch.setattr(staging, "StagedLoop", refuse)
    return Engine().run(step, *feeds)


@pytest.mark.parametrize("case", WRITES)
def test_gradients_pass_through_such_writes(engine, case, monkeypatch):
    def step(x, ids, row):
        blob("table", x)
        last = Traced.over(ids, lambda j, c: WRITES[case](Traced(), j, c), row)
        return ob.grad(last.sum() + ob.sin(blob("table")).sum(), [x, row])

    got = engine.run(step, TABLE[:12], IDS, ROW)
    for x, y in zip(got, unstaged(monkeypatch, step, TABLE[:12], IDS, ROW), strict=True):
        np.testing.assert_allclose(x, y)


LOOKUPS = {
    "one": lambda w, j, c: ob.tanh(c + w[j]),
    "several": lambda w, j, c: ob.tanh(c * w[j] + w[ob.stack([j, j + 1])].sum(0)),
    "in a branch": lambda w, j, c: ob.cond(j > 3, lambda: c * w[j], lambda: c + w[j + 1]),
    "nested": lambda w, j, c: Traced.over(IDS[:2], lambda k, c: ob.tanh(c + w[j + k]), c),
}


@pytest.mark.parametrize("case", LOOKUPS)
def test_sgd_on_lookups_in_a_loop_touches_only_their_rows(engine, case, monkeypatch):
    def updated(w, ids):
        last = Traced.over(ids, lambda j, c: LOOKUPS[case](w, j, c), ROW)
        return w - 0.5 * ob.grad(last.sum(), w)

    engine.run(lambda ids: blob("table", updated(blob("table"), ids))[0], IDS)
    assert not passes_over_the_table(engine.programs[-1])
    (expected,) = unstaged(monkeypatch, updated, TABLE, IDS)
    np.testing.assert_allclose(engine.fetch("table"), expected)


@pytest.mark.parametrize("rows", [3, 40])
def test_lookups_beside_other_uses_have_gradients_of_any_order(engine, rows, monkeypatch):
    def step(w, v, ids):
        def trip(j, c):
            return ob.tanh(c * w[j % 3] + (v * c).mean(0) + v[j % 3] * w[:, j % 3][0])

        first = ob.grad(Traced.over(ids, trip, ROW).sum(), [w, v])
        return *first, *ob.grad(sum((x * x).sum() for x in first), [w, v])

    feeds = TABLE[:rows], TABLE[-rows:], IDS[:4]
    got = engine.run(step, *feeds)
    for x, y in zip(got, unstaged(monkeypatch, step, *feeds), strict=True):
        np.testing.assert_allclose(x, y, atol=1e-12)


@pytest.mark.parametrize("key", [np.s_[:5], np.s_[20:3:-4, 1:], np.s_[7], np.s_[IDS[:2], 1:]])
def test_sgd_on_a_slice_touches_only_its_rows(engine, key):
    def step():
        w = blob("table")
        return blob("table", w - 0.25 * ob.grad((w[key] ** 2).sum() + w[IDS[:1]].sum(), w))[0]

    engine.run(step)
    expected = TABLE.copy()
    expected[key] /= 2
    expected[IDS[0]] -= 0.25
    np.testing.assert_allclose(engine.fetch("table"), expected)
    assert not passes_over_the_table(engine.programs[-1])


@pytest.mark.parametrize(("index", "expected"), [(5, 2 * ROW + 2), (7, 2 * ROW + 1), (50, 0)])
def test_a_written_rows_gradient_comes_from_the_rows_that_are_read(engine, index, expected):
    def step(index, row):
        w = blob("table", ob.scatter(blob("table"), index, row))
        return ob.grad((w[:8] ** 2).sum() + w[np.array([5, 7, 5])].sum(), row)

    np.testing.assert_allclose(engine.run(step, index, ROW)[0], expected)
    assert not passes_over_the_table(engine.programs[-1])


@pytest.mark.parametrize(
    "key",
    [
        np.s_[IDS, 1:],
        np.s_[IDS, :, 2:-2, ::-1],
        np.s_[IDS, :2, :3, 1],
        np.s_[1:, IDS % 3, :, 2:],
        np.s_[IDS[:, None], 1:, IDS, None, 3:],
    ],
)
def test_slices_beside_a_tensor_need_no_position_for_each_element(engine, key):
    x = TABLE[: 10 * 20 * 20].reshape(10, 3, 20, 20)
    (got,) = engine.run(lambda x: x[key], x)
    np.testing.assert_array_equal(got, x[key])
    instructions = engine.programs[-1].instructions
    (gather,) = (i for i in instructions if i.primitive == "gather")
    assert instructions[gather.operands[1]].spec.size < got.size / 4


COUNTERS = {
    "up": (lambda n: 0, lambda i, n: i < n, 1),
    "in strides": (lambda n: 1, lambda i, n: i + 2 <= n, 3),
    "down": (lambda n: n - 1, lambda i, n: i >= 0, -2),
    "to two bounds": (lambda n: 0, lambda i, n: (i < n) & (i < 1000), 1),
    "never": (lambda n: n, lambda i, n: i < n, 1),
}


@pytest.mark.parametrize("case", COUNTERS)
def test_one_lowering_trains_a_loop_up_to_any_length(engine, case, monkeypatch):
    first, holds, stride = COUNTERS[case]

    def step(x):
        n = ob.ones(()).astype(int) * x._lengths[0]
        loop = (lambda i, _: holds(i, n)), (lambda i, total: (i + stride, total + x[i] ** 2))
        return ob.grad(ob.while_loop(*loop, (first(n), x[0] * 0))[1], x)

    graph, lowerings, run = engine.traced(step, TABLE[:20, 0]), [], Scope.run
    monkeypatch.setattr(Scope, "run", lambda *a: lowerings.append(1) or run(*a))
    for n in (20, 50, 53, 61, 75):
        expected, i = np.zeros(n), first(n)
        while holds(i, n):
            expected[i], i = 2 * TABLE[i, 0], i + stride
        np.testing.assert_allclose(engine.run(graph, TABLE[:n, 0])[0], expected)
    assert len(lowerings) == 2


def test_a_slice_between_two_parts_of_a_loops_state_has_their_distance(engine):
    def step(x, i, j):
        def trip(_, state):
            i, j, total = state
            return i + 1, j + 2, total + x[i : j + 1].sum()

        return Traced.over(IDS[:3], trip, (i, j, x[0] * 0))[2]

    assert engine.run(step, np.arange(20.0), 1, 2) == [3 + 9 + 18]
