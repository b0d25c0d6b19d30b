"""The records of the operator table, and the checks that they generate.

A file in tests/operators/table calls `operator(name, ...)` once for each operator:

    operator(
        "onnx.Softmax",
        Sample(ob.softmax, partial(scipy.special.softmax, axis=-1), T(3, 4)),
        Sample(node("Softmax", axis=0), partial(scipy.special.softmax, axis=0), T(3, 4)),
        Refusal(ob.ShapeError, "axis 2 is out of range", node("Softmax", axis=2), T(3, 4)),
    )
"""

import functools
import runpy
import zlib
from pathlib import Path

import numpy as np

import outboard as ob
from outboard._src.tensor import apply_many
from outboard._src.tracing.trace import current_trace

F16, BF16, F32, F64 = map(np.dtype, (np.float16, ob.bfloat16, np.float32, np.float64))
BOOL, I32, I64 = map(np.dtype, (bool, np.int32, np.int64))
FLOATS = (F16, BF16, F32, F64)
SIGNED = tuple(np.dtype(f"i{size}") for size in (1, 2, 4, 8))
INTEGERS = (*SIGNED, *(np.dtype(f"u{size}") for size in (1, 2, 4, 8)))
NUMBERS = (*INTEGERS, *FLOATS)
ALL = (BOOL, *NUMBERS)

# Relative to the largest expected magnitude.
TOLERANCES = {F16: 4e-3, BF16: 3e-2, F32: 1e-5, F64: 1e-11}
FINITE_DIFFERENCE_STEP, FINITE_DIFFERENCE_TOLERANCE = 1e-6, 1e-6

TABLE = {}


@functools.cache
def load():
    """Fill the table from its files."""
    for path in sorted((Path(__file__).parents[1] / "operators" / "table").rglob("*.py")):
        runpy.run_path(path)


def operator(name, *records):
    assert name not in TABLE, f"{name} has two entries"
    TABLE[name] = records


def node(name, outputs=1, /, **attributes):
    """A function that applies one operator: "Add" is ONNX's, and others are "domain.Name"."""

    def apply(*inputs):
        results = apply_many(name, outputs, *inputs, **attributes)
        return results[0] if outputs == 1 else tuple(results)

    return apply


class T:
    """A random input in [low, high), of each dtype that the sample is run with unless given."""

    def __init__(self, *shape, low=-2.0, high=2.0, dtype=None):
        self.shape, self.low, self.high, self.dtype = shape, low, high, dtype

    def draw(self, rng, dtype):
        dtype = np.dtype(dtype if self.dtype is None else self.dtype)
        if dtype == BOOL:
            return np.asarray(rng.random(self.shape) < 0.5)
        if dtype in FLOATS:
            return np.asarray(rng.uniform(self.low, self.high, self.shape)).astype(dtype)
        low = max(int(np.ceil(self.low)), np.iinfo(dtype).min)
        return np.asarray(
            rng.integers(low, max(low + 1, int(np.ceil(self.high))), self.shape, dtype)
        )


class Given:
    """An input with these values, of each dtype that the sample is run with."""

    def __init__(self, values):
        self.values = values

    def draw(self, rng, dtype):
        return np.array(self.values).astype(dtype)


def draw(inputs, dtype, salt):
    rng = np.random.default_rng(zlib.crc32(salt.encode()))
    return [x.draw(rng, dtype) if isinstance(x, T | Given) else x for x in inputs]


class Sample:
    """`function` on the server must agree with `reference` on the host.

    The reference gets floats of the sample's dtype as float64. Its float64 results stand for
    that dtype or, in a sample of integers, for float32. With `gradient`, the first and second
    derivatives by the `T` and `Given` inputs are checked too.
    """

    def __init__(self, function, reference, *inputs, dtypes=(F32, F64), gradient=True):
        self.function, self.reference, self.inputs = function, reference, inputs
        self.dtypes = dtypes
        self.varied = [
            position
            for position, x in enumerate(inputs)
            if isinstance(x, Given) or (isinstance(x, T) and x.dtype is None)
        ]
        self.has_gradient = gradient and bool(self.varied) and F32 in dtypes

    def check_values(self, ws, name):
        def checked(*inputs):
            result = self.function(*inputs)
            assert name in _operators_in(current_trace().graph), "the sample misses its operator"
            return result

        for dtype in self.dtypes:
            inputs = draw(self.inputs, dtype, name)
            exact = [
                x.astype(F64) if dtype in FLOATS and position in self.varied else x
                for position, x in enumerate(inputs)
            ]
            with np.errstate(all="ignore"):
                expected = _as_list(self.reference(*exact))
            actual = _as_list(ws.function(checked)(*inputs))
            assert len(actual) == len(expected)
            for got, want in zip(actual, map(np.asarray, expected), strict=True):
                stands_for = dtype if dtype in FLOATS else F32
                assert_close(got, want, stands_for if want.dtype == F64 else want.dtype, dtype)

    def check_gradients(self, ws, name):
        """Along random directions: against finite differences, and float32 against float64."""
        inputs = draw(self.inputs, F64, name)
        rng = np.random.default_rng(0)
        point = [inputs[position] for position in self.varied]

        def function(*varied):
            chosen = dict(zip(self.varied, varied, strict=True))
            return self.function(*(chosen.get(k, x) for k, x in enumerate(inputs)))

        first = _pullback(function)
        for forward, backward in ((function, first), (first, _pullback(first))):
            gradient = ws.function(backward)(*point)
            assert [(g.dtype, g.shape) for g in gradient] == [(x.dtype, x.shape) for x in point]
            direction = [rng.normal(size=x.shape) for x in point]
            projected = ws.function(lambda *xs, forward=forward: _project(forward(*xs)))
            ahead, behind = (
                projected(
                    *(np.asarray(x + step * d) for x, d in zip(point, direction, strict=True))
                )
                for step in (FINITE_DIFFERENCE_STEP, -FINITE_DIFFERENCE_STEP)
            )
            terms = [g * d for g, d in zip(gradient, direction, strict=True)]
            scale = 1 + sum(np.abs(term).sum() for term in terms)
            slope = (ahead - behind) / (2 * FINITE_DIFFERENCE_STEP)
            assert abs(sum(map(np.sum, terms)) - slope) <= FINITE_DIFFERENCE_TOLERANCE * scale

        single = [x.astype(F32) for x in point]
        exact = ws.function(first)(*(x.astype(F64) for x in single))
        for got, want in zip(ws.function(first)(*single), exact, strict=True):
            assert_close(got, want, F32, "float32 gradient", slack=10)


class Refusal:
    """`function` must fail with this error, and a message that matches."""

    def __init__(self, error, message, function, *inputs):
        self.error, self.message, self.function, self.inputs = error, message, function, inputs


def assert_close(got, want, dtype, context="", slack=1):
    assert (got.dtype, got.shape) == (dtype, want.shape), context
    if dtype not in FLOATS:
        np.testing.assert_array_equal(got, want, err_msg=str(context))
        return
    with np.errstate(over="ignore"):
        rounded = want.astype(dtype).astype(F64)
    want = np.where(np.isinf(rounded), rounded, want.astype(F64))
    tolerance = slack * TOLERANCES[np.dtype(dtype)]
    scale = np.abs(want[np.isfinite(want)]).max(initial=0.1)
    np.testing.assert_allclose(got.astype(F64), want, 0, tolerance * scale, err_msg=str(context))


def _as_list(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def _operators_in(graph):
    return {f"{node.domain}.{node.operator}" for node in graph.nodes}


def _project(result):
    """A fixed, arbitrary combination of all float results; not linear, to have curvature."""
    rng = np.random.default_rng(1)
    total = ob.zeros((), F64)
    for y in _as_list(result):
        if y.dtype in FLOATS:
            weight = rng.normal(size=y.shape).astype(F32)
            total += (weight * (y + 0.1 * y * y)).sum()
    return total


def _pullback(function):
    return lambda *inputs: ob.grad(_project(function(*inputs)), list(inputs))
