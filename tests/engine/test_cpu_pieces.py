"""Long CPU kernels work in pieces: their results, their yield points and their memory."""

import time
import tracemalloc

import numpy as np
import pytest

import outboard as ob
from outboard_kernels.cpu import pieces
from outboard_kernels.cpu.backend import CpuBackend
from outboard_kernels.cpu.executable import CpuExecutable
from support.engine import Engine


class Watched(CpuExecutable):
    """Notes what the last run was given."""

    def run(self, arguments, *rest):
        Watched.last = self, arguments, [None] * len(self._program.stores)
        return super().run(arguments, *rest)


class WatchedBackend(CpuBackend):
    def compile(self, program, requester):
        return Watched(program)


def run(body, *arrays):
    """The results, and a function that runs the same program again with a yield point."""
    results = Engine(WatchedBackend()).run(body, *arrays)
    executable, arguments, replaced = Watched.last
    return results, lambda *rest: executable.run(arguments, replaced, *rest)


def draw(*shape, dtype=np.float32):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def with_nans(x):
    x[::7] = np.nan
    return x


def gradient_of(function):
    return lambda *xs: ob.grad(function(*xs).sum(), xs)


def square_conv(x, w):
    y = ob.conv(x, w, padding=1)
    return y * y


def cases(n):
    """A function and its arguments, of some `n * n` elements. NumPy can run the first group."""
    square, half = draw(n, n), draw(n, n, dtype=np.float16)
    rows = np.random.default_rng(0).integers(0, n, 2 * n)
    stack, images = draw(n // 8, 8, n), draw(n // 16, 4, 16, n // 4)
    as_in_numpy = {
        "integer product": (np.matmul, draw(n // 4, n, dtype=int), draw(n, n // 4, dtype=int)),
        "bool product": (np.matmul, square[: n // 4] > 2, square[:, : n // 4] < -2),
        "float product": (np.matmul, square, square),
        "half product": (np.matmul, half / 4, half / 4),
        "dot product": (np.matmul, draw(16 * n * n), draw(16 * n * n)),
        "batch of products": (np.matmul, draw(n * n // 4, 4, 4), draw(n * n // 4, 4, 4)),
        "strided product": (lambda a, b: a[::2, ::-1] @ b[:, ::2], square, square),
        "elementwise": (lambda x, row: x * row, square, draw(n)),
        "half elementwise": (lambda x: x * x, half),
        "over its own transpose": (lambda x: (y := x * 2) + y.T, square),
        "where": (lambda x, y: np.where(x < 0, x, y), square, draw(n, 1)),
        "where, all from one": (lambda x, c: np.where(c, x.T, x * 2) + x, square, np.True_),
        "where, all from a row": (np.where, np.False_, square, draw(n)),
        "cast": (lambda x: x.astype(np.int16), half),
        "sum": (np.sum, square),
        "sum of columns": (lambda x: x.sum(0), square),
        "sum of few": (lambda x: x.sum(1), stack),
        "maximum of rows": (lambda x: x.max(1), half),
        "sum of a broadcast": (lambda x: np.broadcast_to(x, (n, n)).sum(), draw(n)),
        "cumsum": (np.cumsum, square),
        "cumsum of columns": (lambda x: np.cumsum(x, 0), square),
        "sort of rows": (lambda x: np.argsort(x, 1, kind="stable"), half),
        "long sort": (lambda x: np.argsort(x, kind="stable"), with_nans(draw(n * n))),
        "long sorts": (lambda x: np.argsort(x, 0, kind="stable"), draw(n * n // 2, 2)),
        "gather": (lambda x, i: np.take(x, i, 1), square, rows),
        "gather from a view": (lambda x, i: np.take(x.T, i, 0), square, rows),
        "reshape": (lambda x: x.T.reshape(-1), square),
        "reshape of a result": (lambda x: (x.T * 2).reshape(-1), square),
        "pad": (lambda x: np.pad(x, 2), square),
        "concatenate": (lambda x: np.concatenate([x, x.T], 1), square),
    }
    ours = {
        "sigmoid": (ob.sigmoid, half),
        "softmax": (ob.softmax, square * 1000),
        "masked softmax": (ob.softmax, np.where(draw(n, 1) < 0, -np.inf, square * 1000)),
        "erf": (ob.erf, square * 1000),
        "relu": (ob.relu, square),
        "arange": (lambda: ob.arange(n * n),),
        "random bits": (lambda: ob.random.uniform((n, n), seed=1),),
        "scatter": (lambda x, i: ob.scatter(x, i, x[i], mode="add"), square, rows),
        "pooling": (gradient_of(lambda x: ob.avg_pool(x, 2, 1)), images),
        "convolution": (square_conv, images, draw(4, 4, 3, 3)),
        "half convolution": (ob.conv, images.astype(np.float16), draw(4, 4, 3, 3, dtype="f2")),
        "convolution's gradients": (gradient_of(square_conv), images, draw(4, 4, 3, 3) / 4),
    }
    return as_in_numpy, ours


AS_IN_NUMPY, OURS = cases(64)
CASES = AS_IN_NUMPY | OURS


@pytest.fixture
def small_pieces(monkeypatch):
    return lambda size=61: monkeypatch.setattr(pieces, "PIECE", size)


def count_yield_points(again):
    calls = []
    again(lambda: calls.append(None))
    return len(calls)


@pytest.mark.parametrize("name", CASES)
def test_pieces_give_the_whole_result_and_can_each_be_the_last(small_pieces, name):
    body, *arrays = CASES[name]
    whole, again = run(body, *arrays)
    between_kernels = count_yield_points(again)
    small_pieces(16 if "product" in name else 61)
    results, again = run(body, *arrays)
    for result, expected in zip(results, whole, strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)
    if name in AS_IN_NUMPY:
        np.testing.assert_array_equal(results[0], body(*arrays))
    count = count_yield_points(again)
    assert count >= between_kernels + 16

    calls = iter(range(count // 2))
    with pytest.raises(ob.CancelledError):
        again(lambda: cancel_after(calls))


def cancel_after(calls):
    if next(calls, None) is None:
        raise ob.CancelledError("stop")


def test_a_product_that_would_take_hours_is_cancelled(monkeypatch):
    def product(x):
        wide = ob.broadcast_to(x, (4096, 100_000))
        return wide @ wide.T

    calls = iter(range(3))
    monkeypatch.setattr(pieces, "yield_point", lambda: cancel_after(calls))
    with pytest.raises(ob.CancelledError):
        run(product, draw(4096, 1, dtype=np.int8))


def test_a_guard_names_the_first_bad_element(small_pieces):
    small_pieces()
    indices = np.zeros(1000, int)
    indices[[700, 900]] = 11, 12
    with pytest.raises(ob.IndexOutOfRangeError, match="index 11 "):
        run(lambda x, i: x[i], draw(10), indices)


def test_a_sum_in_pieces_is_as_accurate_as_a_whole_one(small_pieces):
    small_pieces()
    x = np.full((100_000, 2), 0.1, np.float32)
    (sums, running), _ = run(lambda x: (x.sum(0), ob.cumsum(x, 0)), x)
    np.testing.assert_allclose(sums, x.sum(0, np.float64), rtol=3e-7)
    np.testing.assert_allclose(running, x.cumsum(0, np.float64), rtol=1e-7)


def test_a_profile_leaves_out_the_time_between_pieces(small_pieces, monkeypatch):
    small_pieces()
    _, again = run(lambda x: (x @ x).sum(), draw(64, 64, dtype=np.int32))
    waits, timings = [], []
    monkeypatch.setattr(time, "perf_counter", lambda: float(len(waits)))
    again(lambda: waits.append(None), timings)
    assert len(waits) > len(timings) > 0
    assert {timing.seconds for timing in timings} == {0}


@pytest.fixture(scope="module")
def larger_cases():
    as_in_numpy, ours = cases(512)
    return as_in_numpy | ours


@pytest.mark.parametrize("piece", [1 << 14, pieces.PIECE])
@pytest.mark.parametrize("name", CASES)
def test_the_peak_covers_what_kernels_take_in_passing(small_pieces, larger_cases, name, piece):
    small_pieces(piece)
    _, again = run(*larger_cases[name])
    tracemalloc.start()
    try:
        again(lambda: None)
        taken = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    buffers = 200_000  # NumPy's own, of a fixed size
    assert taken - buffers <= Watched.last[0].peak_bytes
