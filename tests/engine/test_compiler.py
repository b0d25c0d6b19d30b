import tracemalloc

import numpy as np
import pytest
import scipy.special

import outboard as ob
from outboard_kernels.cpu.executable import CpuExecutable
from outboard_server.compiler.scope import Scope
from support.engine import Engine, blob
from support.graphs import block, constant, op

X = np.float32([1, 2, 3])


@pytest.fixture
def engine():
    return Engine()


def test_dead_code_and_common_subexpressions_go(engine):
    (y,) = engine.run(lambda x: (ob.log(x), ob.exp(x) + ob.exp(x))[1], X)
    assert engine.primitives == ["feed", "exp", "add"]
    np.testing.assert_allclose(y, 2 * np.exp(X))


def test_constants_and_shape_arithmetic_fold(engine):
    nodes = [
        op("shape", "Shape", "x"),
        constant("one", [1]),
        op("one", "Mul", "one one"),
        op("shape", "Concat", "shape one", axis=0),
        op("y", "Reshape", "x shape"),
    ]
    assert engine.run(block("x", nodes, "y"), X)[0].shape == (3, 1)
    assert (len(engine.programs), engine.primitives) == (1, ["feed", "reshape"])


def test_a_signature_is_lowered_once(engine, monkeypatch):
    lowerings = []
    lower = Scope.run
    monkeypatch.setattr(Scope, "run", lambda *a: lowerings.append(1) or lower(*a))

    def positive(x):
        return x[x > 1].sum()

    results = [engine.run(positive, x)[0] for x in (X, X * 0.9, X + 9, X + 8, X[::-1])]
    np.testing.assert_allclose(results, [5, 4.5, 33, 30, 5])
    assert len(lowerings) == 2  # one for each count
    assert len(engine.programs) == 3  # and they share the segment that counts


def test_the_trips_of_a_loop_share_a_plan(engine):
    body = block("trip going x", [op("x", "Add", "x trip")], "going x")
    total = block("n x", [op("x", "Loop", "n _ x", body=body)], "x")
    assert engine.run(total, 500, 0) == [sum(range(500))]
    assert len(engine.programs) <= 5


def test_buffers_are_released_at_their_last_use(engine):
    def chain(x):
        for _ in range(40):
            x = ob.sin(x)
        return x

    x = np.ones(1 << 18, np.float32)
    tracemalloc.start()
    engine.run(chain, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * x.nbytes
    assert CpuExecutable(engine.programs[-1]).peak_bytes == 2 * x.nbytes


def test_writing_over_a_dead_operand_spares_all_that_lives(engine):
    def tangled(m, x):
        doubled = 2 * x
        view, flat = doubled.T, (x + 1).reshape(-1)
        later = m.exp(doubled) + m.where(x > 0, view, -1) * flat.reshape(80, 80).T
        return (later + later.T) * m.broadcast_to((-x)[0], (80, 80)) - view + x

    x = np.random.default_rng(0).normal(size=(80, 80))
    np.testing.assert_allclose(engine.run(lambda x: tangled(ob, x), x)[0], tangled(np, x))


def test_kernels_for_large_tensors_are_as_right_as_those_for_small(engine):
    x = np.float32([np.nan, np.inf, -np.inf, 1e30, -1e-30, 0, *np.linspace(-9, 9, 99_994)])
    x = x.reshape(100, 1000).T
    (erf,) = engine.run(lambda x: ob.erf(-x), x)
    np.testing.assert_allclose(erf, scipy.special.erf(-x.astype(np.float64)), rtol=4e-7)
    for other in (0, -0.0, np.nan):
        (chosen,) = engine.run(lambda x, other=other: ob.where(x < 1, x, other), x)
        assert chosen.tobytes() == np.where(x < 1, x, other).tobytes()


def test_a_chain_of_10_000_operators_differentiates(ws):
    @ws.function
    def chain(x):
        y = x
        for _ in range(5000):
            y = ob.sin(y) + x
        return y, ob.grad(y.sum(), x)

    y = x = np.array([0.1, 0.5])
    slope = np.ones(2)
    for _ in range(5000):
        y, slope = np.sin(y) + x, np.cos(y) * slope + 1
    np.testing.assert_allclose(chain(x), (y, slope), rtol=1e-10)


def test_a_fifth_derivative(ws):
    @ws.function
    def fifth(x):
        y = ob.exp(2 * x) + x**6
        for _ in range(5):
            y = ob.grad(y, x)
        return y

    assert fifth(np.array(0.5)) == pytest.approx(32 * np.e + 360)


def test_a_blob_that_is_assigned_its_own_value_is_not_stored(engine):
    engine.feed_together({"a": X, "b": 2 * X})
    engine.run(lambda: [blob("b", blob("a")), blob("a", blob("a").detach())])
    assert len(engine.programs[-1].stores) == 1
    assert [engine.fetch(name).tolist() for name in "ab"] == [X.tolist()] * 2
