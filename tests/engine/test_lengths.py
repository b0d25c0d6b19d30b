"""One lowering serves many lengths, and gives each exactly what a lowering of its own would."""

import itertools
import math
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import outboard as ob
from outboard_kernels.cpu.executable import CpuExecutable
from outboard_kernels.extents import Tape, present
from outboard_server.compiler import primitives as p
from outboard_server.compiler.scope import Scope
from outboard_server.execution import plan_cache
from outboard_server.execution.quotas.budget import Kind
from support.engine import Engine, blob
from support.graphs import block, constant, op
from support.table import F32, FLOATS, TABLE, Sample, T, draw, load

load()


@pytest.fixture
def engine():
    return Engine()


@pytest.fixture
def lowerings(monkeypatch):
    calls, run = [], Scope.run
    monkeypatch.setattr(Scope, "run", lambda *a: calls.append(1) or run(*a))
    return calls


def ramp(*shape):
    return np.arange(math.prod(shape), dtype=np.float32).reshape(shape) / 7


def outcome(engine, graph, *feeds):
    try:
        return [(y.dtype, y.shape, y.tobytes()) for y in engine.run(graph, *feeds)]
    except ob.Error as error:
        return type(error), str(error)


STEPS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max]
PICK = st.integers(0, 99)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from(STEPS), PICK, PICK), max_size=6),
    st.tuples(st.integers(2, 9), st.integers(2, 9)),
)
def test_a_recording_holds_only_where_it_gives_the_right_numbers(steps, first):
    def compute(a, b):
        numbers = [a, b, 1, 4]
        for function, left, right in steps:
            x, y = numbers[left % len(numbers)], numbers[right % len(numbers)]
            numbers.append(function(x, y) if y else x)
        return numbers

    tape = Tape(first)
    results = compute(tape.length(0), tape.length(1))
    assert list(map(present, results)) == compute(*first)
    assert tape.recording().replay(first)
    for lengths in np.ndindex(9, 9):
        lengths = [2 + n for n in lengths]
        if sizes := tape.recording().replay(lengths):
            filled = [x if isinstance(x, int) else sizes[x.slot] for x in results]
            assert filled == compute(*lengths)


@pytest.mark.parametrize(
    "use",
    [range, float, str, "{:3}".format, np.sqrt, np.zeros, lambda n: np.int64([n, 3]), math.log],
)
def test_whatever_reads_an_extent_pins_it(use):
    tape = Tape([5])
    assert np.array_equal(use(tape.length(0)), use(5))
    assert tape.recording().replay([5])
    assert tape.recording().replay([6]) is None


def test_slices_are_those_of_python():
    bounds = [None, *range(-7, 8)]
    for extent, step in np.ndindex(6, 5):
        for part in (slice(a, b, [None, 2, 7, -1, -3][step]) for a in bounds for b in bounds):
            (start,), (stride,), (count,) = p.grid_of((extent,), [part])
            assert [start + stride * k for k in range(count)] == list(range(extent)[part])


def with_gradients(name, sample):
    """Return a sample as a function of its random inputs, which also gives their gradients."""
    inputs = draw(sample.inputs, F32 if F32 in sample.dtypes else sample.dtypes[0], name)
    random = [k for k, x in enumerate(sample.inputs) if isinstance(x, T)]
    fixed = {k for k, x in enumerate(inputs) if isinstance(x, np.ndarray)}

    def function(*tensors):
        given = dict(zip(random, tensors, strict=True))
        result = sample.function(
            *(
                given[k] if k in given else ob.asarray(x) if k in fixed else x
                for k, x in enumerate(inputs)
            )
        )
        results = list(result) if isinstance(result, tuple | list) else [result]
        if sample.has_gradient and (sources := [given[k] for k in sample.varied if k in given]):
            total = sum(((y * y).sum() for y in results if y.dtype in FLOATS), ob.zeros(()))
            results += ob.grad(total, sources)
        return results

    return function, [sample.inputs[k] for k in random], [inputs[k] for k in random]


@pytest.mark.parametrize("name", list(TABLE))
def test_an_operator_gives_the_same_bits_and_errors_from_a_template(name):
    sample = next(record for record in TABLE[name] if isinstance(record, Sample))
    function, inputs, arrays = with_gradients(name, sample)
    graph = Engine().traced(function, *arrays)
    for varied in sorted({extent for x in inputs for extent in x.shape if extent > 1})[-2:]:
        engine = Engine()
        for length in (varied, varied + 11, varied + 18, 2, 3):
            rng = np.random.default_rng(length)
            feeds = [
                T(*(length if n == varied else n for n in x.shape), low=x.low, high=x.high).draw(
                    rng, array.dtype
                )
                for x, array in zip(inputs, arrays, strict=True)
            ]
            got = outcome(engine, graph, *feeds)
            assert length == varied or got == outcome(Engine(), graph, *feeds), length


def test_shape_arithmetic_follows_the_length(engine, lowerings):
    nodes = [
        op("shape", "Shape", "x"),
        constant("zero", 0),
        constant("one", 1),
        constant("half", np.float32(0.5)),
        constant("first", [0]),
        op("n", "Gather", "shape zero"),
        op("real", "Cast", "n", to=np.dtype("f4")),
        op("middle", "Mul", "real half"),
        op("middle", "Ceil", "middle"),
        op("middle", "Cast", "middle", to=np.dtype("i8")),
        op("counts", "Range", "middle n one"),
        op("middle", "Unsqueeze", "middle first"),
        op("head", "Slice", "x first middle"),
        op("head", "Div", "head real"),
    ]
    graph = block("x", nodes, "head counts")
    for n in range(20, 200):
        head, counts = engine.run(graph, ramp(n, 3))
        np.testing.assert_array_equal(head, ramp(n, 3)[: (n + 1) // 2] / np.float32(n))
        np.testing.assert_array_equal(counts, np.arange((n + 1) // 2, n))
    assert len(lowerings) <= 3  # the first length, then odd and even ones


def test_one_template_serves_two_lengths_in_either_order(engine, lowerings):
    graph = engine.traced(lambda a, b: (a[:, None] * b).reshape(-1).cumsum(), ramp(5), ramp(6))
    for m, n in [(5, 6), (11, 17), *itertools.product(range(2, 9), repeat=2)]:
        (y,) = engine.run(graph, ramp(m), ramp(n))
        np.testing.assert_allclose(y, np.outer(ramp(m), ramp(n)).cumsum(), 1e-5)
    assert len(lowerings) == 2


def test_a_branch_on_the_length_gets_a_template_for_each_side(engine, lowerings):
    negated, same = block("", [op("y", "Neg", "x")], "y"), block("", [], "x")
    nodes = [
        op("n", "Size", "x"),
        constant("limit", 30),
        op("long", "Greater", "n limit"),
        op("y", "If", "long", then_branch=negated, else_branch=same),
    ]
    for n in [*range(10, 50), *range(10, 50)]:
        (y,) = engine.run(block("x", nodes, "y"), ramp(n))
        np.testing.assert_array_equal(y, -ramp(n) if n > 30 else ramp(n))
    assert len(lowerings) == 3


def test_branches_on_data_are_found_at_new_lengths(engine, lowerings):
    graph = engine.traced(
        lambda x: ob.cond((2 * x).sum() > 0, lambda: x + 1, lambda: x * x), ramp(5)
    )
    for n in [5, 5, *range(5, 40), 5, 5]:
        for x in (ramp(n), -ramp(n)):
            np.testing.assert_array_equal(engine.run(graph, x)[0], x + 1 if x[1] > 0 else x * x)
    assert len(lowerings) <= 4


def test_a_blob_may_grow(engine, lowerings):
    engine.feed("rows", ramp(2, 3))
    graph = block("x", [op("@rows", "Concat", "@rows x", axis=0)], "")
    for k in range(50):
        engine.run(graph, np.full((1, 3), k, np.float32))
    np.testing.assert_array_equal(engine.fetch("rows")[2:, 0], np.arange(50))
    assert len(lowerings) <= 3


def test_an_error_names_the_present_length_and_changes_nothing(engine, lowerings):
    engine.feed("last", np.float32(0))
    graph = engine.traced(lambda x, k: blob("last", x[k]), ramp(20), np.int64(0))
    for n in (20, 21, 22):
        engine.run(graph, ramp(n), 7)
    with pytest.raises(ob.IndexOutOfRangeError, match=r"index 30 is out .* an axis of size 23$"):
        engine.run(graph, ramp(23), 30)
    assert (engine.fetch("last"), len(lowerings)) == (1, 2)


def test_lengths_that_stop_agreeing_are_refused(engine):
    graph = engine.traced(lambda a, b: a + b, ramp(4), ramp(4))
    for n in (4, 5, 6):
        engine.run(graph, ramp(n), ramp(n))
    with pytest.raises(ob.ShapeError, match=r"float32\[7\].* with float32\[8\]"):
        engine.run(graph, ramp(7), ramp(8))


def test_a_graph_that_pins_its_length_still_keeps_a_plan_for_each(engine, lowerings):
    graph = block("x", [op("y", "Det", "x")], "y")
    for n in [*range(2, 16), *range(2, 16)]:
        np.testing.assert_allclose(engine.run(graph, 2 * np.eye(n))[0], 2**n)
    assert len(lowerings) == 14


def test_a_filled_template_is_charged_for_its_own_size(engine, monkeypatch):
    graph = engine.traced(lambda x: ob.softmax(x @ x.T, axis=-1).sum(0), ramp(4, 8))
    executables, run = [], CpuExecutable.run
    monkeypatch.setattr(CpuExecutable, "run", lambda *a: executables.append(a[0]) or run(*a))
    for n in (40, 50, 60, 2000, 30):
        engine.run(graph, ramp(n, 8))
        Engine().run(graph, ramp(n, 8))
        assert executables[-2].peak_bytes == executables[-1].peak_bytes >= 4 * n * n


def test_plans_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(plan_cache, "_FILLED_BYTES", 50_000)
    engine = Engine()
    graph = engine.traced(lambda x: ob.softmax(x @ x.T, axis=-1).sum(0), ramp(4, 8))
    charged = []
    for n in range(20, 200):
        engine.run(graph, ramp(n, 8))
        charged.append(engine.account.memory.bytes_of(Kind.CACHED))
    assert charged[-1] == charged[20]
    engine.device.forget_plans()
    assert engine.account.memory.bytes_of(Kind.CACHED) == 0
