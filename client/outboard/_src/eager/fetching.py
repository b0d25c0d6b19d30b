"""Tells a fetch that the user asked for from one that would silently cut a gradient.

`np.asarray(x)` and `float(x)` ask for a value. `np.array([x, y])`, `math.exp(x)` and SciPy reach
the same two methods of a tensor, but their results look like steps of the computation. Nothing
that the methods are passed shows the difference, so they look at their caller, and refuse unless
it can be seen to ask for the value of this one tensor.
"""

import gc
import itertools
import math
from collections.abc import Iterator
from types import FrameType

import numpy as np

from outboard._src.eager import instructions
from outboard._src.tracing.source import is_numerical_library, user_line
from outboard_protocol.errors import AutogradError, InvalidArgumentError

_TO_ARRAY = (np.array, np.asarray, np.asanyarray, np.ascontiguousarray, np.asfortranarray)
_TO_NUMBER = (float, math.isfinite, math.isinf, math.isnan, math.isclose, math.floor, math.ceil)
_CONSUMERS = (dict, list, max, min, next, sorted, sum, tuple)
_CONVERSIONS = (*_TO_ARRAY, *set(np.sctypeDict.values()))


def require_explicit_fetch(tensor: object, caller: FrameType, as_number: bool = False) -> None:
    """Raise unless `caller` plainly asks for the value of this tensor, which has a gradient."""
    libraries = list(_library_functions(caller))
    if any(name.startswith("numpy.testing.") for name in libraries):
        return
    call = instructions.call_in(caller)
    if libraries:
        culprit = libraries[-1]
    elif _is_among(call.function, _CONVERSIONS):
        if call.first_argument is tensor or not _is_in_a_sequence(tensor):
            return
        culprit = f"{call.name} of a list, or of what may be one,"
    elif as_number and (
        _is_among(call.function, _TO_NUMBER) or instructions.is_binary_operator(caller)
    ):
        return  # The only operator that asks for a number is the `%` that formats it.
    elif _is_mapping_a_fetch(caller, call, as_number):
        return
    else:
        culprit = call.name or "this"
    raise AutogradError(
        f"at {user_line()}: {culprit} would compute on the host, and cut a tensor's gradient; use "
        "operations on tensors, such as ob.stack for a list of them, or ask for the value with "
        "x.numpy() or x.item()"
    )


def refuse_write_to_copy(caller: FrameType) -> None:
    """Refuse `x.numpy()[0] = 1`, which would change only an array that is dropped at once."""
    if instructions.writes_into_result(caller.f_code, caller.f_lasti):
        raise InvalidArgumentError(
            f"at {user_line()}: a fetched value is a copy, so this would change nothing on the "
            "server; assign to the tensor or the blob itself"
        )


def _is_mapping_a_fetch(caller: FrameType, call: instructions.CallSite, as_number: bool) -> bool:
    """Recognise `list(map(float, losses))`, where the caller only consumes an iterator."""
    if not (_is_among(call.function, _CONSUMERS) or instructions.is_iterating(caller)):
        return False
    names = instructions.names_in(caller.f_code)
    fetches = {"float"} if as_number else {"array", "asarray"}
    return "map" in names and "math" not in names and not names.isdisjoint(fetches)


def _is_among(function: object, functions: tuple[object, ...]) -> bool:
    return any(function is other for other in functions)  # `in` would run the user's `__eq__`.


def _is_in_a_sequence(tensor: object) -> bool:
    """Whether a list or tuple holds the tensor. If not, `np.asarray(f())` got it by itself."""
    return any(isinstance(holder, list | tuple) for holder in gc.get_referrers(tensor))


def _library_functions(frame: FrameType | None) -> Iterator[str]:
    """Yield the running NumPy or SciPy functions, out to the one that the user called."""
    while frame and is_numerical_library(frame):
        path = frame.f_globals["__name__"].split(".")
        public = itertools.takewhile(lambda part: not part.startswith("_"), path)
        yield ".".join([*public, frame.f_code.co_qualname])
        frame = frame.f_back
