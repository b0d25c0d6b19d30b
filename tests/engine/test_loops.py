"""What loops are compiled to. tests/sdk/test_scan.py checks their results through a server."""

import numpy as np
import pytest

import outboard as ob
from outboard_kernels.backend import Requester
from outboard_kernels.cpu import small_loops
from outboard_protocol.errors import DataDependentError
from outboard_server.compiler.operators import staging
from outboard_server.compiler.operators.onnx import counting
from outboard_server.compiler.scope import Scope
from support.engine import Engine, blob
from support.graphs import block, constant, op
from support.random_loops import RandomLoops, assert_same

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)


@pytest.fixture
def engine():
    return Engine()


def bodies(program):
    return [[i.primitive for i in body.instructions] for body in program.with_bodies()][1:]


def refuse(*_):
    raise DataDependentError("as if the body read a value")


@pytest.mark.parametrize("seed", range(16))
def test_random_loops_give_what_their_trips_give_one_by_one(seed, monkeypatch):
    program = RandomLoops(seed)
    compiled = program.results_on(Engine())
    monkeypatch.setattr(small_loops, "_MAX_BYTES", 0)
    call_by_call = program.results_on(Engine())
    monkeypatch.setattr(staging, "StagedLoop", refuse)
    one_by_one = program.results_on(Engine())
    assert_same(compiled, one_by_one)
    assert_same(call_by_call, one_by_one)


def test_a_body_is_compiled_once_for_any_number_of_trips(engine):
    def count(limit):
        return ob.while_loop(lambda n: n < limit, lambda n: n + 1, 0)

    assert [engine.run(count, n)[0] for n in (0, 3, 5000)] == [0, 3, 5000]
    assert len(engine.programs) == 1


def test_what_no_trip_changes_is_computed_before_the_loop(engine):
    engine.run(lambda x, w: ob.scan(lambda c, row: (c + row * ob.exp(w), None), w, x)[0], X, X[0])
    (body,) = bodies(engine.programs[-1])
    assert ("exp" in engine.primitives, "exp" in body, "multiply" in body) == (True, False, True)


def test_a_guard_that_no_trip_reaches_does_not_fail(engine):
    def lookup(x, index, trips):
        return ob.while_loop(lambda n, _: n < trips, lambda n, y: (n + 1, x[index]), (0, x[0]))[1]

    np.testing.assert_array_equal(engine.run(lookup, X, 9, 0)[0], X[0])
    with pytest.raises(ob.IndexOutOfRangeError, match="index 9"):
        engine.run(lookup, X, 9, 1)
    assert len(engine.programs) == 1


def test_a_count_of_constants_needs_no_condition_and_no_read(engine):
    def gradient(x):
        y = ob.while_loop(lambda n, _: n > 0, lambda n, y: (n - 3, y * 2), (10, x))[1]
        return ob.grad(y.sum(), x)

    np.testing.assert_array_equal(engine.run(gradient, X)[0], np.full_like(X, 16))
    (program,) = engine.programs
    loops = [i for i in program.instructions if i.primitive == "loop"]
    assert [(i.param("length"), i.param("conditional")) for i in loops] == [(4, False)] * 2


def test_a_light_branch_becomes_a_choice_and_one_that_may_fail_stays(engine):
    def scan_with(arm):
        def body(total, row):
            return ob.cond(row[0] > 0, lambda: total + arm(row), lambda: total), None

        return lambda x: ob.scan(body, x[0, 0] * 0, x)[0]

    np.testing.assert_allclose(
        engine.run(scan_with(lambda row: ob.log(row[0])), X), np.log(X[2:, 0]).sum(), 1e-6
    )
    assert len(bodies(engine.programs[-1])) == 1
    (total,) = engine.run(scan_with(lambda row: row[(row[0] * 4).astype(int)]), X)
    assert total == X[2, 0] + X[3, 2]
    assert len(bodies(engine.programs[-1])) == 2


def test_a_loop_runs_once_although_a_read_needs_only_part_of_it(engine):
    def masked(x):
        last, ys = ob.scan(lambda c, row: (c + row, c), x[0], x)
        doubled = ys * 2
        return last[last > 0], doubled

    engine.run(masked, X)
    assert sum(len(bodies(program)) for program in engine.programs) == 1


def test_a_trip_writes_only_its_part_of_the_state(engine):
    def fill(x):
        def body(state, row):
            n, cache = state
            return (n + 1, ob.dynamic_update_slice(cache, row[None], n)), None

        return blob("cache", ob.scan(body, (1, blob("cache")), x)[0][1])

    engine.feed("cache", np.zeros((64, 3), np.float32))
    engine.run(fill, X)
    np.testing.assert_array_equal(engine.fetch("cache"), np.pad(X, [(1, 59), (0, 0)]))
    assert "scatter_in_place" in bodies(engine.programs[-1])[0]
    engine.feed("cache", np.zeros((4, 3), np.float32))
    with pytest.raises(ob.IndexOutOfRangeError):
        engine.run(fill, X)
    assert not engine.fetch("cache").any()


def test_a_gradient_keeps_one_state_for_each_trip_and_none_of_its_other_values(engine):
    def gradient(x, w):
        def body(state, _):
            for _ in range(20):
                state = ob.sin(state * w)
            return state, None

        return ob.grad(ob.scan(body, x, length=trips)[0].sum(), w)

    x, peaks = np.ones(1 << 16, np.float32), []
    for trips in (10, 30):  # noqa: B007
        engine.run(gradient, x, x)
        peaks.append(engine.device.backend.compile(engine.programs[-1], Requester()).peak_bytes)
    assert peaks[1] - peaks[0] == 20 * x.nbytes


def test_one_lowering_of_a_recurrent_layer_serves_every_length(engine, monkeypatch):
    lowerings, run = [], Scope.run
    monkeypatch.setattr(Scope, "run", lambda *a: lowerings.append(1) or run(*a))
    nodes = [op("y", "LSTM", "x w r"), op("dw", "outboard.Gradient", "y _ w")]
    layer, rng = block("x w r", nodes, "y dw"), np.random.default_rng(0)
    w, r = rng.normal(size=(2, 1, 8, 2))
    for length in (11, 13, 17, 40):
        x = rng.normal(size=(length, 1, 2))
        got = engine.run(layer, x, w, r)
    assert len(lowerings) == 2
    np.testing.assert_array_equal(got[1], Engine().run(layer, x, w, r)[1])


def test_a_body_shares_the_names_around_it(engine):
    body = block("trip going", [op("sum", "Add", "sum trip"), op("last", "Neg", "trip")], "going")
    nodes = [constant("sum", 0), op("", "Loop", "n", body=body)]
    assert engine.run(block("n", nodes, "sum"), 5) == [10]
    assert bodies(engine.programs[-1])
    assert engine.run(block("n", nodes, "sum last"), 5) == [10, -4]


def test_a_body_that_changes_a_shape_goes_trip_by_trip(engine):
    body = block("trip going x", [op("x", "Concat", "x x", axis=0)], "going x")
    (y,) = engine.run(block("n x", [op("y", "Loop", "n _ x", body=body)], "y"), 3, X)
    np.testing.assert_array_equal(y, np.tile(X, (8, 1)))


def test_an_endless_loop_with_a_gradient_is_refused(engine, monkeypatch):
    monkeypatch.setattr(counting, "MAX_STEPS", 100)
    with pytest.raises(ob.LimitError, match="may make 100 trips"):
        engine.run(lambda x: ob.grad(ob.while_loop(lambda y: y > 0, abs, x), x), 1.0)
