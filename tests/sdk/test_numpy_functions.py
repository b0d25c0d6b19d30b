"""NumPy's functions on tensors: their options, hard values and errors. See also the walk."""

import inspect
import io
import math
import types
import warnings

import numpy as np
import pytest
import scipy.special

import outboard as ob

X = np.array([[3.0, -1.0, 4.0, 1.5], [-5.0, 9.0, 2.5, 6.0], [5.5, 3.5, -8.0, 7.0]])
HOLES = np.where([[0, 1, 0, 1], [0, 0, 0, 1], [1, 0, 0, 1]], np.nan, X)
EDGES = np.array([0.0, -0.0, 1e-200, -1e200, 1e200, 2.5, -40.0, np.inf, -np.inf, np.nan])


@pytest.fixture(scope="module")
def ws():
    """What is tested here happens in the client, so one device is enough."""
    with ob.embedded(device="cpu") as client:
        yield client.workspace("numpy")


def line_of(function):
    return f"at test_numpy_functions.py:{inspect.getsourcelines(function)[1]}: "


def assert_agrees(ws, expression, *arrays):
    with warnings.catch_warnings(action="ignore"):
        expected = expression(*arrays)
    results = ws.function(expression)(*arrays)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-12, strict=True)


OPTIONS = {
    "masks": lambda x: (
        np.sum(x, 1, where=x > 0, initial=2),
        np.prod(x, 0, None, None, True, where=x > 2),
        np.max(x, axis=1, where=x < 0, initial=-2),
        np.mean(x, 0, where=x > 0),
        np.std(x, 1, ddof=1, where=x > 0),
        np.var(x, correction=1, keepdims=True),
        np.all(x > 0, 0, where=x > -2),
    ),
    "ufunc methods": lambda x: (
        np.add.reduce(x, axis=None),
        np.maximum.reduce(x, 1, keepdims=True),
        np.multiply.accumulate(x, 1),
        np.subtract.outer(x[0], 0.1),
        np.add(x, 1, dtype=np.float32, casting="same_kind"),
        *np.divmod(x, 2),
    ),
    "statistics": lambda x: (
        np.average(x, 0, [1, 2, 4]),
        np.average(x, weights=abs(x)),
        np.percentile(x, [0, 10, 50, 100], 1, keepdims=True),
        np.median(x, axis=(0, 1), overwrite_input=False),
        np.cov(x, x * x, rowvar=False, bias=True),
        np.diff(x, 2, 0),
        np.trapezoid(x, x[:, 0], axis=0),
        np.sort(x, 0, kind="stable"),
    ),
    "arranging": lambda x: (
        np.pad(x, ((1, 0), (0, 2)), constant_values=7),
        np.append(x, [0.1, 0.2]),
        np.delete(x, [0, -1], 1),
        np.delete(x, np.s_[::5]),
        np.rot90(x, -1),
        np.tril(x[0], -1),
        np.fft.ifftshift(x, 0),
        *np.meshgrid(x[0], x[:, 0], x[1, :2], indexing="ij", sparse=True),
        *np.where(x > 3),
        np.clip(x, max=2),
        np.round(x / 7, 2),
    ),
    "products": lambda x: (
        np.tensordot(x[None], x.T, ([2, 1], [0, 1])),
        np.einsum("ij,kj", x, x, optimize=True),
        np.linalg.vector_norm(x, ord=3, keepdims=True),
        np.linalg.norm(x, np.inf, axis=1),
        np.cross(x, x[:, ::-1], axis=0),
        np.vecdot(x, x, axis=0),
        np.kron(x, x[0]),
    ),
    "methods": lambda x: (x.dot(x.T), x.copy(), x.round(-1), x.take([1, 0], 1), x.trace(1)),
    "scipy": lambda x: (scipy.special.expit(x), scipy.special.erf(x), scipy.special.log_expit(x)),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options_are_numpys(ws, name):
    assert_agrees(ws, OPTIONS[name], X)


def test_nans_are_skipped_or_kept_as_in_numpy(ws):
    functions = (np.nansum, np.nanprod, np.nanmean, np.nanstd, np.nanmax, np.nanmedian, np.median)
    assert_agrees(ws, lambda x: [f(x, axis) for f in functions for axis in (0, None)], HOLES)
    x = ws.tensor(HOLES[0], requires_grad=True)
    assert ob.grad(np.nanmean(x) + np.nanvar(x), x).tolist() == [0, 0, 1, 0]


def test_values_at_the_edges_are_numpys(ws):
    binary = (np.hypot, np.logaddexp, np.fmax, np.fmin, np.copysign, np.heaviside, np.isclose)
    assert_agrees(ws, lambda x: [f(x[:, None], x) for f in binary], EDGES)
    assert_agrees(ws, lambda x: [np.trunc(x), np.exp2(x), np.signbit(x), *np.modf(x)], EDGES)
    assert_agrees(ws, lambda x: [np.median(x[a:b]) for a, b in ((0, 0), (3, 5), (6, 8))], EDGES)
    assert np.round(ws.tensor(np.float16([1000.5, 0.126])), 2).tolist() == [
        1000.5,
        np.float16(0.13),
    ]
    assert np.hypot(ws.tensor(np.float16(300)), 400).item() == 500


def test_gradients_at_the_edges_are_the_limits(ws):
    a = ws.tensor(np.array([0, 3e200, -np.inf, -np.inf]), requires_grad=True)
    b = np.array([0, 4e200, 1, -np.inf])
    np.testing.assert_allclose(ob.grad(np.hypot(a, b)[:2].sum(), a), [0, 0.6, 0, 0])
    assert ob.grad(np.logaddexp(a, b).sum(), a).tolist() == [0.5, 0, 0, 0.5]


def test_integers_keep_their_dtype(ws):
    def expression(x):
        return np.reciprocal(x), np.round(x, 1), np.trunc(x), np.sum(x, where=x > 1), np.fmax(x, 2)

    assert_agrees(ws, expression, np.int64([1, -1, 2, 2**62 + 1]))


def test_comparisons_and_descriptions_are_python_values(ws):
    x = ws.tensor(X, requires_grad=True)
    assert np.allclose(x, X + 1e-9) is True
    assert np.array_equal(x, X + 1e-9) is False
    assert np.array_equal(x, X[0]) is False
    described = ws.function(
        lambda x: (np.shape(x), np.ndim(x), np.size(x, 1), np.result_type(x, 1))
    )
    assert described(X) == ((3, 4), 2, 4, np.float64)
    np.save(file := io.BytesIO(), x)
    assert np.array_equal(np.load(io.BytesIO(file.getvalue())), X)


def test_out_and_where_write_into_an_eager_tensor(ws):
    x = ws.tensor([0.0, 2.0, 4.0], requires_grad=True)
    out = np.ones_like(x)
    assert np.divide(8, x, out=out, where=x != 0) is out
    assert (out.tolist(), ob.grad(out.sum(), x).tolist()) == ([1, 4, 2], [0, -2, -0.5])
    np.add.at(out, [0, 0], x[1:])
    np.copyto(out, -1, where=x == 4)
    assert out.tolist() == [7, 4, -1]
    np.sum(X, axis=1, out=out)
    assert out.tolist() == [7.5, 12.5, 8]
    np.exp(0, out=out)
    assert out.tolist() == [1, 1, 1]
    with pytest.raises(ob.ShapeError, match="does not fit"):
        np.sum(X, axis=0, out=out)


REFUSALS = {
    "numpy.linalg.svd cannot": lambda x: np.linalg.svd(x),
    "numpy.fft.rfft cannot": lambda x: np.fft.rfft(x),
    "numpy.nextafter cannot": lambda x: np.nextafter(x, 0),
    "the ufunc gammaln cannot": lambda x: scipy.special.gammaln(x),
    "numpy.add.reduceat cannot": lambda x: np.add.reduceat(x, [0]),
    "numpy.exp with `where`": lambda x: np.exp(x, where=x > 0),
    "numpy.add with this `casting`": lambda x: np.add(x, 1, casting="unsafe"),
    "numpy.add of floats with an integer": lambda x: np.add(x, 1, dtype=int),
    "numpy.reshape with this `order`": lambda x: np.reshape(x, -1, order="F"),
    "numpy.quantile with this `method`": lambda x: np.quantile(x, 0.5, method="lower"),
    "numpy.nan_to_num with this `copy`": lambda x: np.nan_to_num(x, copy=False),
    "numpy.pad with the mode": lambda x: np.pad(x, 1, "mean"),
    "numpy.linalg.norm of a matrix": lambda x: np.linalg.norm(x, 2),
    "numpy.sum can write only": lambda x: np.sum(x, 0, out=np.zeros(4)),
    "numpy.add can write only": lambda x: np.zeros((3, 4)).__iadd__(x),
    "numpy.add.at can write only": lambda x: np.add.at(np.zeros(4), [0], x[0, 0]),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_cannot_run_on_the_server_is_named_with_its_line(ws, message):
    wrong = REFUSALS[message]
    for attempt in (lambda: wrong(ws.tensor(X)), lambda: ws.function(wrong)(X)):
        with pytest.raises(ob.UnsupportedError, match=line_of(wrong) + message):
            attempt()


HIDDEN_FETCHES = {
    "np.array of a list": lambda x: np.array([x, 2 * x]),
    "np.asarray of a list": lambda x: np.asarray([y.sum() for y in x]),
    "np.float32 of a list": lambda x: (lambda rows: np.float32(rows))(list(x)),
    "np.asanyarray of a list": lambda x: np.asanyarray(list(x)),
    "np.array of a list,": lambda x: (lambda rows: np.array(rows[-2:]))(list(x)),
    "np.array of a list, or": lambda x: (lambda rows: np.array(rows[0]))([list(x)]),
    "np.array of a list, or of": lambda x: np.array((lambda: [x + 1])()),
    "this would compute": lambda x: np.array(X.T).dot(x),
    "this would": lambda x: X * [x],
    "list would": lambda x: list(map(math.exp, x[0])),
    "np.exp would": lambda x: np.exp([x, x]),
    "np.dot would": lambda x: np.dot([x[0], x[1]], X[0]),
    "numpy.mean": lambda x: np.mean([x, x]),
    "math.exp": lambda x: math.exp(x[0, 0]),
    "X.T.dot": lambda x: X.T.dot(x),
    "numpy.lib.vectorize": lambda x: np.vectorize(abs)(x),
    "numpy.ma.core.MaskedArray": lambda x: np.ma.array(X) * x,
    "numpy.polynomial.polynomial.polyder": lambda x: np.polynomial.polynomial.polyder(x),
    "scipy.special.softmax": lambda x: scipy.special.softmax(x),
}


@pytest.mark.parametrize("message", HIDDEN_FETCHES)
def test_a_fetch_that_would_cut_a_gradient_is_refused(ws, message):
    compute, x = HIDDEN_FETCHES[message], ws.tensor(X, requires_grad=True)
    with pytest.raises(ob.AutogradError, match=line_of(compute) + message):
        compute(x)
    np.testing.assert_allclose(compute(x.detach()), compute(X))
    with ob.no_grad():
        np.testing.assert_allclose(compute(x), compute(X))
    with pytest.raises(ob.TracingError, match=line_of(compute)):
        ws.function(compute)(X)


def test_a_gradient_is_not_lost_in_an_array(ws):
    x, array = ws.tensor([1.0, 2.0], requires_grad=True), np.zeros(2)
    with pytest.raises(ob.AutogradError, match="would compute on the host"):
        array[:] = x
    with pytest.raises((ob.AutogradError, ValueError)):  # NumPy may replace the error of a scalar
        array[0] = x[0]
    assert not array.any()


def test_fetches_are_told_apart_in_code_that_has_no_source(ws):
    names = {"np": np, "math": math, "x": ws.tensor([1.0, 2.0], requires_grad=True)}

    def run(expression):  # as Python's prompt does
        return types.FunctionType(compile(expression, "<stdin>", "eval"), names)()

    assert run("np.asarray(x).sum() + np.array(2 * x).sum() + float(x[0])") == 10
    for expression in ("np.array([x])", "math.exp(x[0])"):
        with pytest.raises(ob.AutogradError):
            run(expression)


def test_statistics_of_integers_keep_their_last_digits(ws):
    seconds = np.int64([1_700_000_001, 1_700_000_003, 1_700_000_008])
    for statistic in (np.var, np.std, np.nanvar, np.nanstd, np.cov):
        result = statistic(ws.tensor(seconds))
        assert result.dtype == np.float32
        np.testing.assert_allclose(result, statistic(seconds), rtol=1e-6)


def test_a_polynomial_of_small_integers_does_not_wrap_around(ws):
    assert np.polyval([1, 2, 3], ws.tensor(np.uint8([20]))).item() == 443


def test_a_value_that_is_asked_for_is_fetched(ws):
    x = ws.tensor(X, requires_grad=True)
    total, held, last = x.sum(), {"all": [x]}, -1
    for array in (
        np.asarray(x * 1),
        np.asarray(held["all"][last], dtype=np.float32),
        np.asarray(x + 0 if held else None),
        *[np.asarray(tensor) for tensor in held["all"]],
        np.asarray(x),
        np.array(x, np.float32),
        x.numpy(),
        np.array([r.numpy() for r in x]),
    ):
        assert array.tolist() == x.tolist() == X.tolist()
    assert [float(total), total.item(), np.float32(total), float(x.sum())] == [28] * 4
    assert "%.1f" % total == "28.0"  # noqa: UP031
    assert (f"{total:.0f}", math.exp(float(total)), math.isnan(total)) == (
        "28",
        math.exp(28),
        False,
    )
    np.testing.assert_allclose(x, X)
    np.testing.assert_array_equal(x, X)
    np.testing.assert_array_almost_equal(x, X)
    np.testing.assert_almost_equal(total, 28)
    np.testing.assert_equal(x, X)


def test_a_fetch_may_be_mapped_over_tensors(ws):
    x = ws.tensor(np.float32([1, 2])).requires_grad_()
    losses = [x.sum(), x.max()]
    assert (list(map(float, losses)), sum(map(float, losses))) == ([3, 2], 5)
    total, largest = map(np.asarray, losses)
    assert (type(total), largest) == (np.ndarray, 2)
