"""One trace serves many lengths, and the results are those of tracing anew for each."""

import collections
import contextlib
import dataclasses
import fractions
import functools
import gc
import json
import math
import random
import tracemalloc
import types

import numpy as np
import pytest

import outboard as ob
from outboard import nn, optim
from outboard._src import ops
from outboard._src.trace_cache import cache as trace_cache
from outboard._src.tracing.trace import Trace
from outboard._src.transport.remote_graph import RemoteGraph

LENGTHS = [3, 5, 8, 1, 13, 2, 21, 7, 4, 16, 6, 9]
TABLE = np.arange(64 * 64, dtype=np.float32).reshape(64, 64) / 4096


def counted(monkeypatch, owner, method):
    calls, original = [], getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *args: calls.append(1) or original(*args))
    return calls


@pytest.fixture
def traces(monkeypatch):
    return counted(monkeypatch, Trace, "finish")


@pytest.fixture
def steps(monkeypatch):
    return counted(monkeypatch, RemoteGraph, "step")


def batch(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def assert_same(got, expected):
    assert np.shape(got) == np.shape(expected)
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4)


def assert_like_numpy(ws, body, lengths=LENGTHS):
    function = ws.function(lambda x: body(ob, x))
    for t in lengths:
        assert_same(function(batch(2, t, 4)), body(np, batch(2, t, 4)))
    return function


def test_a_function_that_reads_no_shape_is_traced_once(ws, traces):
    assert_like_numpy(ws, lambda m, x: m.tanh(x).mean(1) * x.ndim)
    assert len(traces) == 1


# Each takes a module, a tensor of (2, t, 4), and its length.
SHARED = {
    "reshape": lambda m, x, t: x.reshape(2, t, 2, x.shape[2] // 2).reshape(2 * t, -1),
    "arange": lambda m, x, t: x + m.arange(t)[:, None] + m.arange(1, 2 * t + 1, 2)[:, None],
    "table": lambda m, x, t: x + m.asarray(TABLE)[:t, :4] + m.asarray(TABLE)[-t:, t : t + 4],
    "mask": lambda m, x, t: (m.tril(m.ones((t, t))) * m.asarray(TABLE)[:t, :t]) @ x,
    "index": lambda m, x, t: x - x[:, t - 1][:, None] + x[:, t // 2, None, :],
    "reverse": lambda m, x, t: x[:, t - 1 :: -1],
    "floats": lambda m, x, t: x / t + x * t**-0.5 + 1 / t - t**2 * 0.01 + (t / 3) // 1,
    "negative": lambda m, x, t: x + -t // 3 + (1 - t) % 4 + abs(-t) + divmod(t, 3)[1],
    "size": lambda m, x, t: x.sum() / x.size + x * 0 + x.nbytes,
    "pad": lambda m, x, t: m.pad(x, [(0, 0), (t, -t % 4), (0, 0)])[:, -t:],
    "roll": lambda m, x, t: m.roll(x, t // 2, 1),
    "tile": lambda m, x, t: m.tile(x[:, :1], (1, t, 1)),
    "split": lambda m, x, t: m.concatenate(m.split(x, [t // 2], 1)[::-1], 1),
    "linspace": lambda m, x, t: x * m.linspace(0, 1, t)[:, None],
    "eye": lambda m, x, t: m.eye(t) @ x + m.full((t, 1), t) + m.asarray(t, "float32"),
    "assert": lambda m, x, t: x if isinstance(t, int) and 0 < t <= 512 and t is not None else None,
    "numpy": lambda m, x, t: np.broadcast_to(np.minimum(x, t), np.shape(x)),
}
BRANCHING = {
    "if": lambda m, x, t: x * 2 if t > 6 else -x,
    "parity": lambda m, x, t: x + 1 if t % 2 else x,
    "min": lambda m, x, t: x * min(t, 5),
}
FIXING = {
    "range": lambda m, x, t: x + sum(range(t)),
    "len": lambda m, x, t: x / len(x[0]),
    "sqrt": lambda m, x, t: x / math.sqrt(t) + math.ceil(t / 3) + round(t / 4),
    "numpy": lambda m, x, t: x + TABLE[:t, :4] + np.arange(t)[:, None] + np.prod(x.shape),
    "text": lambda m, x, t: x * len(f"{t}" + str(t) + "%d" % t + "a" * t),  # noqa: UP031
    "hash": lambda m, x, t: x * {5: 2, 8: 3}.get(t, 1),
    "bits": lambda m, x, t: x * t.bit_length() + (t & 3) + (1 << t % 4) + 2 ** (t % 3),
    "json": lambda m, x, t: x * len(json.dumps([t] * t)),
    "fraction": lambda m, x, t: x * float(t * fractions.Fraction(1, 3)),
    "attribute": lambda m, x, t: x + m.eye(t, 4, t // 4),
    "long sum": lambda m, x, t: x * (sum([t] * 600) / 600),
    "large": lambda m, x, t: x * (t * 2**62 % 7),
}


@pytest.mark.parametrize("name", SHARED)
def test_code_that_computes_with_a_length_is_traced_twice(ws, traces, name):
    assert_like_numpy(ws, lambda m, x: SHARED[name](m, x, (x + 1).shape[1]))
    assert len(traces) == 2


@pytest.mark.parametrize("source", [lambda x: x, lambda x: x + 1], ids=["argument", "result"])
@pytest.mark.parametrize("name", BRANCHING)
def test_each_branch_has_one_more_trace(ws, traces, name, source):
    assert_like_numpy(ws, lambda m, x: BRANCHING[name](m, x, source(x).shape[1]))
    assert len(traces) == 3


@pytest.mark.parametrize("source", [lambda x: x, lambda x: x + 1], ids=["argument", "result"])
@pytest.mark.parametrize("name", FIXING)
def test_a_fixed_length_costs_nothing_once_it_is_known(ws, traces, steps, name, source):
    lengths = LENGTHS[:5]
    function = assert_like_numpy(ws, lambda m, x: FIXING[name](m, x, source(x).shape[1]), lengths)
    assert len(traces) <= len(lengths)
    assert len(steps) <= 2 * len(lengths)
    traces.clear(), steps.clear()
    for t in lengths:
        function(batch(2, t, 4))
    assert (len(traces), len(steps)) == (0, len(lengths))


@pytest.mark.parametrize("seed", range(20))
def test_random_programs(ws, traces, seed):
    rng = random.Random(seed)
    same_shape = [f for name, f in SHARED.items() if name != "reshape"]
    parts = rng.choices(same_shape, k=4) + rng.choices(list(BRANCHING.values()), k=1)
    parts.append(rng.choice([lambda m, x, t: x[:, : (t + 1) // 2], lambda m, x, t: x.repeat(2, 1)]))
    rng.shuffle(parts)

    def program(m, x):
        for part in parts:
            x = m.sin(part(m, x, x.shape[1]).astype("float32") / 64)
        return x

    assert_like_numpy(ws, program, rng.sample(range(1, 30), 16))
    assert len(traces) <= 5


def test_the_client_checks_the_lengths_of_arguments_itself(ws, steps):
    assert_like_numpy(ws, lambda m, x: x * 2 if x.shape[1] > 6 else -x)
    assert len(steps) == len(LENGTHS)


@pytest.mark.parametrize("source", [lambda x: x, lambda x: x + 1], ids=["argument", "result"])
@pytest.mark.parametrize(
    "formula",
    [
        lambda t: t**3 * t / 1e18,
        lambda t: t * t * 2654435761 % 1000,
        lambda t: -t * 10**15 // 10**14,
        lambda t: (t + (2**63 - 100)) % 7,
        lambda t: (t * 2**46 + 1) / 3 - t * 2**46 // 3,
        lambda t: t * 0.1 % 0.3 + t * 0.1 // 0.3,
        lambda t: 1 if t * t * 2**31 > 0 else 2,
    ],
)
def test_arithmetic_is_exactly_that_of_python(ws, formula, source):
    function = ws.function(lambda x: x[0] * formula(source(x).shape[0]))
    for t in (3, 5, 16, 70_000, 9, 100_000):
        assert function(np.ones(t)) == formula(t)


def test_a_slice_between_lengths_is_clamped_around_a_loop_that_reads_data(ws):
    def body(x):
        k = x.shape[0] - 1

        def trip(i, total):
            return i + 1, total + x[x > i].sum() + x[k : k + 3].sum()

        last = x[k]
        _, total = ob.while_loop(lambda i, _: i < 2, trip, (0, 0.0))
        return x[k - 4 : k].sum() + x[k : k + 3] + last + total

    function = ws.function(body)
    for t in (5, 6, 7, 3):
        x = np.arange(t, dtype=np.float32) + 1
        assert_same(function(x), [x[t - 5 : t - 1].sum() + 4 * t + 2 * x.sum() - 1])


def test_a_rank_that_depends_on_a_length(ws):
    assert_like_numpy(ws, lambda m, x: x * x.squeeze().ndim)


def test_code_that_asks_for_the_type_gets_an_int(ws):
    assert_like_numpy(ws, lambda m, x: x if type(x.shape[1]) is int else -x)


@pytest.mark.parametrize("dtype", ["float16", "int8", "uint8", "float64", "bool"])
def test_a_length_is_as_weak_as_an_int(ws, dtype):
    def body(x):
        t = x.shape[0]
        return x * t, x / t, x * (t / 2), ob.asarray(t), ob.asarray(1 / t), x * np.sqrt(t)

    def on_host(x):
        return x * (np.ones(1, dtype) * x.shape[0]), x * np.where(True, np.float16(1), x.shape[0])

    for each in (body, lambda x: body(x)[:-1], on_host):
        function = ws.function(each)
        for t in (3, 5, 7):
            x = np.ones(t, dtype)
            for got, expected in zip(function(x), ws.function(each)(x), strict=True):
                np.testing.assert_array_equal(got, expected, strict=True)


def test_lengths_that_leave_the_function(ws):
    kept = []

    @ws.function
    def measure(x):
        kept.append(x.shape[0])
        return x.shape, [x.shape[0], 1], x.shape[0] / 2

    for t in (3, 5, 7):
        assert json.dumps(measure(batch(t))) == json.dumps([[t], [t, 1], t / 2])
    assert kept == [3, 5, 7]
    assert type(kept[1]) is int
    assert ws.function(lambda x: x.reshape(kept[1], 1) * kept[2])(np.ones(5))[0] == 7


Size = collections.namedtuple("Size", "rows half")


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    value: object


STORES = {
    "attribute": (lambda o, t: setattr(o, "t", t), lambda o: o.t),
    "class": (lambda o, t: setattr(type(o), "t", t), lambda o: o.t),
    "float": (lambda o, t: setattr(o, "t", t / 2), lambda o: int(json.loads(json.dumps(o.t)) * 2)),
    "tuples": (lambda o, t: o.log.append((t, Size((t,), t / 2))), lambda o: o.log[-1][1].rows[0]),
    "deque": (lambda o, t: o.queue.append(t), lambda o: o.queue[-1]),
    "key": (lambda o, t: o.log.append({t: 1}), lambda o: max(o.log[-1])),
    "set": (lambda o, t: o.log.append({t}), lambda o: max(o.log[-1])),
    "slot": (lambda o, t: o.log.append(Slotted(t)), lambda o: o.log[-1].value),
    "closure": (lambda o, t: o.log.append(lambda: t), lambda o: o.log[-1]()),
}


@pytest.mark.parametrize("name", STORES)
def test_a_stored_length_is_a_plain_number(ws, traces, name):
    class Owner:
        pass

    (store, load), owner = STORES[name], Owner()
    owner.log, owner.queue = [], collections.deque()
    function = ws.function(lambda x: store(owner, (x + 1).shape[0]) or x)
    for t in (3, 5, 7):
        function(batch(t))
        assert (type(load(owner)), load(owner)) == (int, t)
    assert len(traces) == 3


def test_writes_and_objects_that_keep_no_length_leave_it_open(ws):
    runs, config = [], types.SimpleNamespace(scale=2)

    def body(x):
        runs.append("traced")
        sizes, results = types.SimpleNamespace(t=x.shape[0]), []
        with ob.no_grad():
            results.append(x * sizes.t * config.scale)
        return results

    function = ws.function(body)
    for t in LENGTHS:
        assert_same(function(batch(t))[0], batch(t) * t * 2)
    assert len(runs) == 2


def with_except(t):
    try:
        return int.bit_length(t)
    except TypeError:
        return -1


def with_bare_except(t):
    try:
        return int.bit_length(t)
    except:  # noqa: E722
        return -1


def with_suppress(t):
    with contextlib.suppress(TypeError):
        return int.bit_length(t)
    return -1


@pytest.mark.parametrize("helper", [with_except, with_bare_except, with_suppress])
def test_code_that_could_catch_a_type_error_gets_an_int(ws, helper):
    assert_like_numpy(ws, lambda m, x: x * helper(x.shape[1]), LENGTHS[:3])


class Encoder(json.JSONEncoder):
    pass


@pytest.mark.parametrize(
    "use",
    [
        json.dumps,
        json.JSONEncoder().encode,
        lambda x, e=Encoder: e().encode(x),
        functools.partial(json.dumps, indent=1),
    ],
)
def test_code_that_calls_a_library_runs_once_for_a_call(ws, use):
    runs = []
    function = ws.function(lambda x: runs.append(1) or x * len(use(x.shape)))
    for t in (3, 5, 7):
        function(batch(t))
    assert len(runs) == 3


def test_code_that_advances_an_iterator_skips_nothing(ws):
    seeds = iter(range(100))
    function = ws.function(lambda x: x[0] * next(seeds) + 0 * int.bit_length(x.shape[0]))
    assert [function(np.ones(t)) for t in (3, 5, 7)] == [0, 1, 2]


def test_traces_for_fixed_lengths_take_bounded_memory(ws, traces, monkeypatch):
    monkeypatch.setattr(trace_cache, "_MAX_BYTES", 4 << 20)
    function = ws.function(lambda x: (np.tri(len(x)) @ x).sum())
    tracemalloc.start()
    try:
        for t in range(256, 296):  # Together they have 23 MiB of constants.
            assert function(np.ones(t)) == t * (t + 1) / 2
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 8 << 20
    finally:
        tracemalloc.stop()
    function(np.ones(293))
    assert len(traces) == 40


def test_a_length_that_is_assigned_outside_the_function_stays_current(ws):
    longest, last = 0, None

    @ws.function
    def scale(x):
        nonlocal longest, last
        longest, last = max(longest, x.shape[0]), x.shape
        return x / longest

    for k, t in enumerate(LENGTHS):
        assert_same(scale(batch(t)), batch(t) / max(LENGTHS[: k + 1]))
        assert last == (t,)


def test_a_fixed_batch_size_leaves_the_length_free(ws, traces):
    function = ws.function(lambda x: ob.stack([row * row.shape[0] for row in x + 1]))
    for shape in [(2, 3), *((3, t) for t in LENGTHS[1:])]:
        assert_same(function(batch(*shape)), (batch(*shape) + 1) * shape[1])
    assert len(traces) <= 3


def test_errors_are_those_of_a_first_trace(ws):
    @ws.function
    def halve(x):
        t = x.shape[0]
        assert t <= 10, f"{t} is too long"
        return x.reshape(t // 2, 2) * (1 / (t - 8))

    halve(batch(2)), halve(batch(4))
    line = halve.__wrapped__.__code__.co_firstlineno + 4
    with pytest.raises(ob.ShapeError, match=rf"test_lengths.py:{line}: cannot reshape"):
        halve(batch(5))
    with pytest.raises(AssertionError, match="12 is too long"):
        halve(batch(12))
    with pytest.raises(ZeroDivisionError):
        halve(batch(8))
    assert_same(halve(batch(6)), batch(6).reshape(3, 2) / -2)


def test_a_growing_blob(ws, traces):
    ws.feed("cache", np.zeros((0, 4), np.float32))

    @ws.function
    def attend(k):
        ws["cache"] = cache = ob.concatenate([ws["cache"], k])
        return cache.sum(0) / cache.shape[0]

    rows = batch(12, 1, 4)
    for t, row in enumerate(rows[:6], 1):
        assert_same(attend(row), rows[:t].mean((0, 1)))
    assert_same(list(attend.map(rows[6:]))[-1], rows.mean((0, 1)))
    assert len(traces) == 2


def test_a_job_may_grow_a_blob(ws):
    ws.feed("log", np.zeros(0, np.float32))

    @ws.function
    def note(x):
        ws["log"] = ob.concatenate([ws["log"], x])

    note.start(np.ones(1, np.float32), steps=4).wait()
    assert ws.fetch("log").tolist() == [1] * 4


def test_a_shape_from_the_list_of_blobs_is_assumed_too(ws):
    function = ws.function(lambda: ws["w"].sum() / ws.blobs()["w"].shape[0])
    for t in (2, 3, 4):
        ws.feed("w", np.ones(t))
        assert function() == 1


def test_map_goes_through_branches_and_fixed_lengths(ws):
    def body(x):
        t = (x + 1).shape[0]
        return x * t if t > 6 else x * sum(range(t))

    batches = [batch(t) for t in LENGTHS * 2]
    for got, x in zip(ws.function(body).map(batches), batches, strict=True):
        assert_same(got, body(x))


def test_jobs_saving_and_drawing_take_the_branch_for_their_arguments(ws):
    function = ws.function(lambda x: ob.exp(x) if (x + 1).shape[0] > 6 else ob.sin(x))
    function(batch(2)), function(batch(3))
    assert "Exp" in function.draw(batch(7)).svg
    assert "Assume" not in function.draw(batch(7)).svg
    function.save("f", batch(4))
    assert_same(ws.load_function("f")(batch(4)), np.sin(batch(4)))
    job = function.start(batch(9), steps=1)
    job.wait()
    assert_same(job.results()[0], np.exp(batch(9)))
    assert "Sin" in str(function.profile(batch(5)))


def test_a_function_is_saved_for_the_blobs_as_they_are_now(ws):
    function = ws.function(lambda: ws["w"].sum())
    for w in (np.ones(2, np.float32), np.ones((2, 3))):
        ws.feed("w", w)
        function(), function.save("sum")
        assert ws.load_function("sum")() == w.size


def test_lengths_in_branches_and_loops(ws):
    def body(x):
        t = x.shape[0]
        y = ob.cond(x.sum() > 0, lambda: x * len(range(t)), lambda: x / (x + 1).shape[0])
        _, y = ob.while_loop(lambda k, y: k < t, lambda k, y: (k + 1, y + y.shape[0]), (0, y))
        return y * t

    function = ws.function(body)
    for t, sign in zip(LENGTHS, [1, -1, -1] * 4, strict=True):
        x = np.full(t, sign, np.float32)
        assert_same(function(x), ((x * t if sign > 0 else x / t) + t * t) * t)


def test_lengths_in_scans_gradients_and_updates(ws, traces):
    ws.feed("rows", np.zeros((32, 4), np.float32))

    @ws.function
    def step(x):
        t, width = x.shape
        scaled = ops.recompute(lambda y: y.reshape(y.shape[0], 2, 2).reshape(t, width) / t)(x)
        total, _ = ops.scan(lambda sum, row: (sum + row * t, None), ob.zeros(width), scaled, t)
        ws["rows"][:t] = ob.grad((total * total).sum(), x) + 0 * ob.random.uniform((t, 1))
        return ob.one_hot(ob.random.permutation(t), t).sum()

    for t in LENGTHS:
        assert step(batch(t, 4)) == t
        assert_same(ws.fetch("rows")[:t], np.tile(2 * batch(t, 4).sum(0), (t, 1)))
    assert len(traces) == 2


def test_a_loop_that_changes_its_state_only_at_some_lengths(ws):
    function = ws.function(lambda x: ob.while_loop(lambda y: y.sum() < 3, lambda y: y + x, x[:1]))
    assert function(np.ones(1)) == 3
    with pytest.raises(ob.ShapeError, match="the body turns"):
        function(np.ones(2))


def test_our_layers_fix_no_length(ws, traces):
    attention, norm = nn.Attention(ws, "attention", 4, 2), nn.BatchNorm(ws, "norm", 4)
    optimizer = optim.Adam(ws, attention.parameters, lr=0.0)

    def step(x, mask):
        y = norm(attention(x, mask=mask).swapaxes(1, 2), training=True)
        y = ob.tensordot(y, ob.dot(x, y), ([2], [1])) + np.average(x, 1, np.ones(1) + x).sum() * 0
        optimizer.minimize(y.mean())
        return y

    def arguments(size, t):
        return batch(size, t, 4), np.tri(t, dtype=bool)

    function = ws.function(step)
    function.save("step", *arguments(2, 3))
    loaded = ws.load_function("step")
    shapes = [(2, 3), (3, 5), (1, 2), (4, 1)]
    expected = [ws.function(step)(*arguments(*shape)) for shape in shapes]
    traces.clear()
    for shape, result in zip(shapes, expected, strict=True):
        assert_same(function(*arguments(*shape)), result)
        assert_same(loaded(*arguments(*shape)), result)
    assert len(traces) == 1
    with pytest.raises(ob.InvalidArgumentError, match="needs 2 values"):
        function(*arguments(1, 1))


@pytest.fixture
def decoder(ws, tmp_path):
    """A model that appends `x @ w` to a cache."""
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 8, opset_import: ["" : 17]>
    g (float[1, 2] x, float[past, 2] cache) => (float[total, 2] grown)
    <float[2, 2] w = {1, 2, 3, 4}> { k = MatMul(x, w)  grown = Concat<axis = 0>(cache, k) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "decoder.onnx")
    return ws.load_onnx(tmp_path / "decoder.onnx")


@pytest.mark.parametrize("way", ["arrays", "tensors", "traced"])
def test_a_model_is_traced_once_and_keeps_its_checks(ws, decoder, traces, steps, way):
    x, cache = np.ones((1, 2), np.float32), np.zeros((0, 2), np.float32)
    call = ws.function(lambda x, cache: decoder(x, +cache)) if way == "traced" else decoder
    given = ws.tensor if way == "tensors" else np.asarray
    cache, wide = given(cache), given(np.ones((3, 3), np.float32))
    steps.clear()
    with ob.no_grad() if way == "tensors" else contextlib.nullcontext():
        for _ in range(5):
            cache = call(x, cache)["grown"]
        assert (len(traces), len(steps)) == (1, 5)
        with pytest.raises(ob.ShapeError, match=r"got float32\[3, 3\] for 'cache'"):
            call(x, wide)
    assert cache.tolist() == [[4, 6]] * 5
