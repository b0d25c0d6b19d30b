"""Eagerly, one tensor among an operation's operands is enough to say where it runs."""

import numpy as np
import pytest

import outboard as ob

X = np.float32([[1, 2, 3], [4, 5, 7]])
ROW, IMAGE, HEADS = X[0], X[None], X[None, None]
PICKS, ONE, HALF = np.array([1, 0]), np.array(1), np.float32(0.5)

CASES = {
    "arange": (ob.arange, ONE, ONE + 5, ONE),
    "arange float64": (lambda *bounds: ob.arange(*bounds, dtype=np.float64), HALF, ONE + 5),
    "asarray": (lambda a, b: ob.asarray([[a], [b]], np.float64), ROW, ROW),
    "attention": (ob.attention, HEADS, HEADS, HEADS, np.eye(2, dtype=bool)),
    "avg_pool": (lambda x: ob.avg_pool(x, 2), IMAGE),
    "batch_norm": (ob.batch_norm, X, ROW, ROW, ROW, ROW),
    "clip": (ob.clip, X, HALF, ROW),
    "concatenate": (lambda *parts: ob.concatenate(parts, None), X, ROW),
    "conv": (ob.conv, IMAGE, IMAGE, ROW[:1]),
    "cross_entropy": (lambda x, y, w: ob.cross_entropy(x, y, weight=w), X, PICKS, ROW),
    "dot": (ob.dot, X, np.stack([X.T, X.T])),
    "einsum": (lambda a, b: ob.einsum("ij,j", a, b), X, ROW),
    "full": (lambda x: ob.full((2, 3), x, np.int8), ROW),
    "full_like": (ob.full_like, X, HALF),
    "full_like dtype": (lambda x, value: ob.full_like(x, value, np.float16), X, HALF),
    "index": (lambda x, a, b: ob.index(x, (a, [b, b])), X, PICKS, ONE),
    "layer_norm": (ob.layer_norm, X, ROW, ROW),
    "linspace": (ob.linspace, HALF, ROW),
    "not_equal": (ob.not_equal, X, ROW),
    "one_hot": (lambda x: ob.one_hot(x, 3), PICKS),
    "outer": (ob.outer, X, ROW),
    "pad": (lambda x, value: ob.pad(x, 1, constant_values=value), X, HALF),
    "renorm": (lambda x, p, limit: ob.renorm(x, p, 0, limit), X, HALF, HALF),
    "repeat": (ob.repeat, ROW[:2], PICKS),
    "scatter": (ob.scatter, X, PICKS, ROW),
    "stack": (lambda *parts: ob.stack(parts), X, X),
    "sum of a list": (lambda *parts: ob.sum(parts), X, X),
    "take": (ob.take, X, PICKS),
    "take_along_axis": (lambda x, at: ob.take_along_axis(x, at, None), X, PICKS),
    "tril": (ob.tril, X, ONE),
    "where": (ob.where, X > 2, X, ROW),
    "bernoulli": (lambda p, n: ob.random.bernoulli(p, (n, 9), seed=0), HALF, ONE),
    "beta": (lambda a, b: ob.random.beta(a, b, seed=0), X, ROW),
    "dropout": (lambda x, rate: ob.random.dropout(x, rate, seed=0), X, HALF),
    "gamma": (lambda k, scale: ob.random.gamma(k, scale, seed=0), X, ROW),
    "integers": (lambda low, high: ob.random.integers(low, high, seed=0), PICKS, ONE + 9),
    "normal": (lambda *given: ob.random.normal(*given, seed=0), PICKS + 2, HALF, HALF),
    "permutation": (lambda n: ob.random.permutation(n, seed=0), ONE + 5),
    "poisson": (lambda lam: ob.random.poisson(lam, seed=0), X),
    "shuffle": (lambda x: ob.random.shuffle(x, seed=0), ROW),
    "uniform": (lambda *given: ob.random.uniform(*given, seed=0), PICKS + 2, HALF, ONE),
}


@pytest.mark.parametrize("name", CASES)
def test_any_one_operand_may_be_the_tensor(ws, name):
    operation, *arrays = CASES[name]
    expected = ws.function(operation)(*arrays)
    for position, array in enumerate(arrays):
        result = operation(*arrays[:position], ws.tensor(array), *arrays[position + 1 :])
        pairs = (
            zip(result, expected, strict=True) if type(result) is tuple else [(result, expected)]
        )
        for tensor, wanted in pairs:
            np.testing.assert_allclose(tensor.numpy(), wanted, rtol=1e-5, strict=True)
