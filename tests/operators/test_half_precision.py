"""With 16-bit floats, only results are rounded: not Python numbers, and not partial sums."""

import numpy as np
import pytest

import outboard as ob

HALVES = [np.float16, ob.bfloat16]


def assert_rounded_once(got, exact, dtype):
    assert got.dtype == dtype
    np.testing.assert_array_equal(np.float64(got), np.float64(np.asarray(exact).astype(dtype)))


@pytest.mark.parametrize("dtype", HALVES)
def test_a_python_number_is_not_rounded_before_use(ws, dtype):
    x = np.array([0, 2**-10, 0.25, 0.75, 256]).astype(dtype)

    def uses(x, number):
        return x * 1e-8, x / 1e5, 70000 / (x + 3), x - 257, x * number, x**1.003

    exact = uses(np.float64(x), 65600.0)
    with np.errstate(over="ignore"):
        for got, want in zip(ws.function(uses)(x, 65600.0), exact, strict=True):
            assert_rounded_once(got, want, dtype)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_comparison_rounds_a_python_number_to_the_tensors_dtype(ws, dtype):
    x = np.array([0.1, 0.3, 1, 2048]).astype(dtype)

    def comparisons(x, number):
        return x == number, number < x, x.clip(None, number) <= number, x == 2049

    expected = (*comparisons(x, dtype(0.3))[:3], x == dtype(2049))
    np.testing.assert_array_equal(ws.function(comparisons)(x, 0.3), expected)
    np.testing.assert_array_equal(ws.function(lambda x: comparisons(x, 0.3))(x), expected)


def test_a_comparison_does_not_round_a_python_number_to_zero_or_infinity(ws):
    x = np.float16([0, 2048, np.inf])

    def comparisons(x, tiny):
        return x >= tiny, x == -tiny, x > 1e5, x == 70000, x == np.inf

    exact = comparisons(np.float64(x), 1e-8)
    np.testing.assert_array_equal(ws.function(comparisons)(x, 1e-8), exact)


def test_a_python_number_is_not_rounded_before_it_is_scattered(ws):
    add = ws.function(lambda x, where: ob.scatter(x, where, 1e-8, "add"))
    assert_rounded_once(add(np.float16([0]), np.zeros(1000, int)), [1e-5], np.float16)


def over_uses(w):
    return sum(w.astype(np.float32) for _ in range(300))


def over_trips(w):
    def trip(count, carried, total):
        return count + 1, carried, total + (w * 0.5).astype(np.float32) + carried * 0.5

    return ob.while_loop(lambda count, *_: count < 300, trip, (0, w, ob.zeros(())))[2]


def over_two_broadcasts(w):
    return (w * ob.ones(70_300, w.dtype)).sum() - (w * ob.ones(70_000, w.dtype)).sum()


def over_lookups(w):
    return w.reshape(1)[ob.zeros(300, int)].sum()


@pytest.mark.parametrize("total", [over_uses, over_trips, over_two_broadcasts, over_lookups])
def test_a_gradient_is_summed_in_32_bits(ws, total):
    gradient = ws.function(lambda w: ob.grad(total(w), w))(np.ones((), ob.bfloat16))
    assert_rounded_once(gradient, 300.0, ob.bfloat16)


def test_a_gradient_rule_does_not_overflow_on_the_way(ws):
    x = np.float16([300, 1000])
    gradient = ws.function(lambda x: ob.grad(ob.arctan(x).sum() * 1e5, x))(x)
    assert_rounded_once(gradient, 1e5 / (1 + np.float64(x) ** 2), np.float16)
