"""An np.float64 is a Python float too, but it is never rounded unless a float tensor asks."""

import operator

import numpy as np
import pytest

import outboard as ob

SECONDS = np.int64([1_700_000_001, 1_700_000_003])
MEAN = SECONDS.mean()


def in_every_mode(ws, compute, x, scalar):
    """The results with the scalar as an argument, as a part of the graph, and eagerly."""
    yield ws.function(compute)(x, scalar)
    yield ws.function(lambda x: compute(x, scalar))(x)
    with ws:
        yield [result.numpy() for result in compute(ws.tensor(x), scalar)]


def test_it_stays_float64_beside_integers(ws):
    def compute(x, m):
        chosen = np.where(x > m, m, x), np.where(x > m, m, 0.1), np.clip(x, m, None)
        return x - m, m - x, x - (0.5 * m + m / 2), np.maximum(x, m), (x > m) * m, *chosen

    for results in in_every_mode(ws, compute, SECONDS, MEAN):
        for result, expected in zip(results, compute(SECONDS, MEAN), strict=True):
            np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_it_takes_the_dtype_of_floats(ws, dtype):
    def compute(x, s):
        return (
            *(x / s, s * x, x * (1 - s), x**s, ob.maximum(x, s), ob.clip(x, -s, s)),
            *(ob.where(x > 1, x, s), ob.pad(x, 1, constant_values=s), ob.scatter(x, 0, s)),
            *(ob.full_like(x, s), ob.hypot(x, s), ob.quantile(x, s), ob.dot(x, s)),
            *(ob.renorm(x, 2, 0, s), ob.random.dropout(x, s), ob.grad(x.sum(), x, s)),
        )

    results = ws.function(compute)(np.array([1, 2], dtype), np.sqrt(0.25))
    assert [result.dtype for result in results] == [dtype] * len(results)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_on_the_left_of_an_operator_it_is_a_python_float_too(ws, dtype):
    names = ["eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul", "truediv", "floordiv", "mod"]
    operators = [getattr(operator, name) for name in (*names, "pow")]

    def compute(x, s):
        return [*(op(s, x) for op in operators), *(op(x, s) for op in operators), *divmod(s, x)]

    x = np.array([0.1, 0.03, 2], dtype)
    expected = ws.function(compute)(x, 0.1)
    assert expected[0].tolist() == [True, False, False]
    for results in in_every_mode(ws, compute, x, np.float64(0.1)):
        for result, of_python_float in zip(results, expected, strict=True):
            np.testing.assert_array_equal(result, of_python_float, strict=True)


def test_it_is_stored_as_float64(ws):
    def store(value):
        ws["argument"], ws["enclosed"] = value, MEAN
        return value

    ws.feed("fed", MEAN)
    ws.feed("listed", [MEAN, 0.1])
    ws["assigned"] = MEAN
    values = [ws.function(store)(MEAN), ws.tensor(MEAN).numpy(), ws.fetch("listed")[0]]
    values += [ws.fetch(name) for name in ("fed", "assigned", "argument", "enclosed")]
    assert [(value.dtype, value.item()) for value in values] == [(np.float64, MEAN)] * len(values)


def test_a_python_float_of_the_same_value_has_a_graph_of_its_own(ws):
    subtract = ws.function(lambda x, m: x - m)
    subtract.save("subtract", SECONDS, 0.5)
    x = ws.tensor(SECONDS)
    for function in (subtract, ws.load_function("subtract"), lambda _, m: x - m):
        dtypes = [function(SECONDS, m).dtype for m in (float(MEAN), MEAN, float(MEAN))]
        assert dtypes == [np.float32, np.float64, np.float32]
    both = ws.function(lambda x: ((x - float(MEAN)).dtype, (x - MEAN).dtype))
    assert both(SECONDS) == (np.float32, np.float64)


def test_as_the_parameter_of_a_distribution_it_is_only_a_number(ws):
    with ws:
        assert ob.random.normal(3, 0, np.sqrt(2 / 3)).dtype == np.float32
