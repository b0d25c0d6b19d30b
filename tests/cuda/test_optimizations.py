"""Optimised plans give what plain ones give, in which each primitive is a kernel of its own."""

import numpy as np
import pytest

import outboard as ob
from outboard_kernels.cuda.backend import CudaBackend
from support.engine import Engine, blob
from support.graphs import block, constant, op

F32 = np.float32
OPEN = 1009  # A graph that is traced with this length works for others. Fixed axes stay far below.


def engines(driver):
    return Engine(CudaBackend(driver)), Engine(CudaBackend(driver, optimize=False)), Engine()


def whole_numbers(rng, shape):
    """Their sums and products are exact in any order, so results must agree to the bit."""
    return rng.integers(-3, 4, shape).astype(F32)


def random_step(rng, x, pool):
    """One more value from `x` and perhaps another of the pool, with whatever shape that gives."""
    tensor, shape = x
    axis = int(rng.integers(len(shape)))
    alike = [t for t, s in pool if all(a in (1, b) for a, b in zip(s, shape, strict=True))]
    other = alike[rng.integers(len(alike))]
    with_axis = lambda n: (*shape[:axis], n, *shape[axis + 1 :])  # noqa: E731
    match rng.integers(12):
        case 0 | 1:
            return tensor + other, shape
        case 2:
            return ob.where(tensor > other, other, -tensor), shape
        case 3:
            return ob.sign(tensor) * other - 1, shape
        case 4 | 5:
            axes = tuple({axis, int(rng.integers(len(shape)))})
            reduce = (ob.sum, ob.max, ob.min)[rng.integers(3)]
            kept = tuple(1 if a in axes else n for a, n in enumerate(shape))
            return reduce(tensor % 5, axes, keepdims=True), kept
        case 6:
            return tensor - tensor.max(axis, keepdims=True), shape
        case 7:
            order = rng.permutation(len(shape)).tolist()
            return ob.transpose(tensor, order), tuple(shape[a] for a in order)
        case 8:
            new = [-1 if n > OPEN // 16 else n for n in shape[::-1]]
            return (tensor.reshape(new), shape[::-1]) if new.count(-1) < 2 else x
        case 9:
            part = [slice(None, None, -1), slice(1, None), slice(None, None, 2)][rng.integers(3)]
            length = len(range(shape[axis])[part])
            return (tensor[(*[slice(None)] * axis, part)], with_axis(length)) if length else x
        case 10:
            return ob.concatenate([tensor, tensor * 2], axis), with_axis(2 * shape[axis])
    return ob.sign(tensor) @ ob.sign(tensor).mT, (*shape[:-1], shape[-2])


@pytest.mark.parametrize("seed", range(24))
def test_random_programs_that_overwrite_their_blobs(driver, seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.choice([2, 3, 4, 4, 8], 3).tolist())
    blobs = {name: whole_numbers(rng, shape) for name in "abc"}

    def body(x):
        rng = np.random.default_rng(seed)
        pool = [(x, shape), *((blob(name), shape) for name in blobs)]
        for _ in range(14):
            pool.append(random_step(rng, pool[-1 - rng.integers(4)], pool))
        same = [tensor for tensor, s in pool if s == shape]
        for name in blobs:  # swaps and flips too, which must not be made in place
            value = same[-1 - rng.integers(min(5, len(same)))]
            blob(name, value[::-1] if rng.integers(4) == 0 else value % 7)
        return [tensor for tensor, _ in pool[-3:]]

    x, results = whole_numbers(rng, shape), []
    for engine in engines(driver):
        engine.feed_together({name: array.copy() for name, array in blobs.items()})
        outputs = [output for _ in range(3) for output in engine.run(body, x)]
        results.append([*outputs, *map(engine.fetch, blobs)])
    for fused, plain, on_cpu in zip(*results, strict=True):
        np.testing.assert_array_equal(fused, plain, strict=True)
        np.testing.assert_array_equal(fused, on_cpu, strict=True)


def random_walk(rng, pool, steps):
    for _ in range(steps):
        pool.append(random_step(rng, pool[-1 - rng.integers(min(3, len(pool)))], pool))
    return pool


def body_for_any_length(seed, shape):
    """A random program with a loop, and an update in place that fails if it starts too late."""

    def body(x, start):
        rng = np.random.default_rng(seed)
        pool = random_walk(rng, [(x, shape)], 4)
        rows, (_, *row) = pool[-1]

        def trip(total, x):
            inner = random_walk(rng, [(x[None], (1, *row)), (total[None], (1, *row))], 3)
            return (total + inner[-1][0].sum()) % 7, inner[-2][0].max()

        total, peaks = ob.scan(trip, rows[0], rows)
        blob("log", ob.dynamic_update_slice(blob("log"), peaks, start))
        pool = random_walk(rng, [*pool, (total[None], (1, *row))], 4)
        return [blob("log")[::2], *(tensor for tensor, _ in pool[-3:])]

    return body


@pytest.mark.parametrize("seed", range(4))
def test_random_programs_at_changing_lengths(driver, seed):
    rng = np.random.default_rng(seed)
    shape = tuple(np.roll([OPEN, *rng.choice([2, 3, 4], 2)], seed).tolist())
    fused, plain, _ = engines(driver)
    log = np.zeros(5 * OPEN, F32)
    fused.feed("log", log.copy())
    graph = fused.traced(body_for_any_length(seed, shape), np.empty(shape, F32), np.int64(0))
    for length in (37, 39, 41, 40, 12, 42, 44, 41):
        x, start = whole_numbers(rng, [length if n == OPEN else n for n in shape]), rng.integers(9)
        with pytest.raises(ob.IndexOutOfRangeError):
            fused.run(graph, x + 1, len(log))
        results = [fused.fetch("log").copy(), *fused.run(graph, x, start), fused.fetch("log")]
        for fresh in plain, Engine():
            fresh.device.forget_plans()  # It therefore lowers and plans for just this length.
            fresh.feed("log", log.copy())
            expected = [log, *fresh.run(graph, x, start), fresh.fetch("log")]
            for ours, theirs in zip(results, expected, strict=True):
                np.testing.assert_array_equal(ours, theirs, strict=True)
        log = expected[-1]
    assert len(fused.programs) <= 4  # The other lengths came from templates.
    assert {"loop", "scatter_in_place"} <= {*fused.primitives}


@pytest.mark.parametrize("dtype", [np.float16, ob.bfloat16, F32, np.float64])
def test_fusing_a_chain_changes_no_bit(driver, dtype):
    x, b = np.random.default_rng(0).normal(size=(2, 12, 12)).astype(dtype)
    fused, plain, _ = (
        engine.run(lambda x, b: ob.tanh(x.T * b[0] + b) * ob.exp(x) / 3 - x * x, x, b)[0]
        for engine in engines(driver)
    )
    np.testing.assert_array_equal(fused, plain, strict=True)


@pytest.mark.parametrize(
    "shape", [(5, 8), (3, 7), (2, 1028), (1, 70_000), (1, 33_333), (4000, 8), (999, 3)], ids=str
)
@pytest.mark.parametrize("axis", [0, 1])
def test_passes_over_rows_and_columns_of_any_size(driver, shape, axis):
    def body(x):
        centred = x - x.max(axis, keepdims=True)
        blob("y", centred * 2 + centred.sum(axis, keepdims=True))
        return x.min(axis)

    x = whole_numbers(np.random.default_rng(0), shape)
    centred = x - x.max(axis, keepdims=True)
    for engine in engines(driver)[:2]:
        np.testing.assert_array_equal(engine.run(body, x)[0], x.min(axis))
        expected = centred * 2 + centred.sum(axis, keepdims=True)
        np.testing.assert_array_equal(engine.fetch("y"), expected)


def test_random_words_are_the_same_however_they_are_walked(driver):
    def body():
        x = ob.random.uniform((6, 8), seed=1)
        y, z = ob.random.uniform((6, 8), seed=2), ob.random.uniform((7,), seed=3)
        return x, y.T[1:, ::-2], z

    fused, *others = (engine.run(body) for engine in engines(driver))
    for other in others:
        for ours, theirs in zip(fused, other, strict=True):
            np.testing.assert_array_equal(ours, theirs)


def test_a_network_gives_the_same_with_its_channels_last(driver):
    def body(x, w, v):
        y = ob.max_pool(ob.relu(ob.conv(x, w, padding=1)), 3, stride=2, padding=1)
        y = ob.conv(y - y.max((0, 2, 3), keepdims=True), v)
        return y, *ob.grad(y.sum(), [x, w, v])

    rng = np.random.default_rng(0)
    feeds = [whole_numbers(rng, shape) for shape in [(2, 3, 8, 8), (4, 3, 3, 3), (8, 4, 2, 2)]]
    last, *others = (engine.run(body, *feeds, tf32=True) for engine in engines(driver))
    for other in others:
        for ours, theirs in zip(last, other, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=2e-3 * np.abs(theirs).max())


def test_a_failed_check_stops_writes_that_were_fused_with_their_arithmetic(driver):
    step = block(
        "i",
        [
            constant("one", F32(1)),
            op("@early", "Add", "@early one"),
            op("row", "Gather", "@table i"),
            op("@late", "Add", "@late row"),
        ],
        "",
    )
    engine = Engine(CudaBackend(driver))
    blobs = {"early": np.zeros(4, F32), "late": np.zeros(4, F32), "table": np.ones((2, 4), F32)}
    engine.feed_together(blobs)
    for count in (1, 2, 3):
        engine.run(step, 1)
        with pytest.raises(ob.IndexOutOfRangeError, match="index 2 "):
            engine.run(step, 2)
        for name in ("early", "late"):
            np.testing.assert_array_equal(engine.fetch(name), np.full(4, count))


def test_a_check_sees_elements_that_a_slice_leaves_out(driver):
    with pytest.raises(ob.InvalidArgumentError, match="negative power -1"):
        Engine(CudaBackend(driver)).run(lambda n: (2**n)[:2], [1, 2, -1])
