"""Calls every public function of NumPy's with tensors that require a gradient.

Whenever NumPy accepts a call on arrays, the same call on tensors must give NumPy's values and the
gradient that finite differences of NumPy's function give, or else raise our error.
"""

import contextlib
import re
import warnings

import numpy as np
import pytest

import outboard as ob

RNG = np.random.default_rng(0)
ARRAYS = {
    "a": RNG.uniform(0.1, 0.9, (3, 3)),
    "b": RNG.uniform(1.1, 1.9, (3, 3)),
    "u": RNG.uniform(-0.9, 0.9, 3),
    "v": RNG.uniform(-0.9, 0.9, 3),
    "cube": RNG.uniform(-2, 2, (2, 4, 2)),
}
DIRECTIONS = {name: RNG.normal(size=x.shape) for name, x in ARRAYS.items()}
MASK = ARRAYS["a"] > 0.5

# A function gets the first of these that NumPy accepts. Names stand for ARRAYS.
ARGUMENTS = [
    *[("a",), ("u",), ("a", 1), ("a", "b"), ("u", "v"), ("a", "u"), ("cube", 2), ("a", (9,))],
    *[("cube", 0, 2), ("u", "v", 1), ("a", np.float64), ("u", "v", "u"), ("u", (2, 3))],
]
# These would accept one of those in a sense that tests little.
SPECIAL = {
    **dict.fromkeys(["concat", "concatenate", "stack", "multi_dot"], (["a", "b"],)),
    **dict.fromkeys(["column_stack", "dstack", "hstack", "row_stack", "vstack"], (["u", "v"],)),
    **dict.fromkeys(["compress", "extract"], (MASK[0], "u")),
    **dict.fromkeys(["nanpercentile", "nanquantile", "percentile", "quantile"], ("a", 0.3)),
    **dict.fromkeys(["dot", "inner", "kron", "linspace", "polyval"], ("a", "u")),
    **dict.fromkeys(["broadcast_arrays", "meshgrid"], ("u", "v")),
    **dict.fromkeys(["acosh", "arccosh"], ("b",)),
    "array_split": ("cube", 3, 1),
    "clip": ("a", 0.3, 0.6),
    "einsum": ("ij,j", "a", "u"),
    "matrix_power": ("a", 3),
    "select": ([MASK, ~MASK], ["a", "b"]),
    "take_along_axis": ("a", np.array([[2, 0, 1]]), 1),
    "where": (MASK, "a", "b"),
}

# These take a file, write in place, change settings, print, run tests or ask about host memory.
NOT_ABOUT_VALUES = re.compile(
    r"save.*|load.*|genfromtxt|from(file|regex|buffer|string|_dlpack)|set_?(print|buf|err).*|show_.*"
    r"|printoptions|info|test|isfortran|nested_iters|copyto"
)
# Their floats do not depend on an argument's values, or are the very value that was asked for.
WITHOUT_GRADIENT = {"empty_like", "full_like", "imag", "ones_like", "zeros_like"}
FETCHES = {"array", "asanyarray", "asarray", "ascontiguousarray", "asfortranarray"}


def public_functions():
    for module in (np, np.linalg, np.fft):
        for name in sorted(module.__all__):
            function = getattr(module, name)
            is_function = callable(function) and not isinstance(function, type)
            if is_function and not NOT_ABOUT_VALUES.fullmatch(name):
                yield name, function
            if isinstance(function, np.ufunc) and function.nin == 2 and function.__name__ == name:
                for method in ("reduce", "accumulate", "outer"):
                    yield f"{name}.{method}", getattr(function, method)


def call(function, arguments, values):
    def filled(argument):
        if isinstance(argument, list):
            return [filled(item) for item in argument]
        return values.get(argument, argument) if isinstance(argument, str) else argument

    with warnings.catch_warnings(action="ignore"):
        result = function(*map(filled, arguments))
    return list(result) if isinstance(result, list | tuple) else [result]


def on_arrays(function, arguments, step=0.0):
    return call(function, arguments, {k: x + step * DIRECTIONS[k] for k, x in ARRAYS.items()})


def suitable_arguments(name, function):
    if name in SPECIAL:
        return SPECIAL[name]
    is_binary = name.endswith(".outer") or getattr(function, "nin", 1) == 2
    for arguments in [("a", "u")] if is_binary else ARGUMENTS:
        with contextlib.suppress(Exception):  # NumPy refuses with errors of many kinds
            on_arrays(function, arguments)
            return arguments
    return None  # it takes no floats


def holds_floats(result):
    return np.asarray(result).dtype.kind in "fc"


def check_call(name, function, arguments, tensors):
    results = call(function, arguments, tensors)
    expectations = on_arrays(function, arguments)
    for position, (result, expected) in enumerate(zip(results, expectations, strict=True)):
        if not isinstance(result, ob.Tensor):
            assert name in FETCHES or not holds_floats(result), "floats from the host"
            continue
        assert (result.shape, result.dtype) == (np.shape(expected), np.result_type(expected))
        if name != "empty_like":
            np.testing.assert_allclose(result.numpy(), expected, rtol=1e-12, atol=1e-14)
        if holds_floats(expected) and name not in WITHOUT_GRADIENT:
            check_gradient(function, arguments, tensors, position, result)


def check_gradient(function, arguments, tensors, position, result, step=1e-6):
    seed = np.asarray(np.random.default_rng(1).normal(size=result.shape))
    ahead, behind = (on_arrays(function, arguments, s)[position] for s in (step, -step))
    slope = np.sum(seed * (ahead - behind)) / (2 * step)
    used = {k: x for k, x in tensors.items() if repr(k) in repr(arguments)}
    gradients = ob.grad(result, used, seed)
    claimed = sum(np.vdot(gradients[k].numpy(), DIRECTIONS[k]) for k in used)
    assert claimed == pytest.approx(slope, rel=1e-5, abs=1e-7, nan_ok=True)


def test_every_function_is_right_or_raises_our_error():
    with ob.embedded(device="cpu") as client:
        ws = client.workspace("walk")
        tensors = {k: ws.tensor(x, requires_grad=True) for k, x in ARRAYS.items()}
        right, refusals = set(), {}
        for name, function in public_functions():
            if arguments := suitable_arguments(name, function):
                try:
                    check_call(name, function, arguments, tensors)
                    right.add(name)
                except (ob.UnsupportedError, ob.AutogradError) as error:
                    refusals[name] = str(error)
                except Exception as error:
                    error.add_note(f"in {name}{arguments}")
                    raise
    for name, message in refusals.items():
        assert re.match(rf"at test_numpy_walk\.py:\d+: .*\b{name}\b", message), message
    assert {"dot", "norm", "where", "hypot", "exp2", "logaddexp", "median", "add.reduce"} <= right
    assert {"svd", "fft", "interp", "subtract.reduce"} <= set(refusals)
