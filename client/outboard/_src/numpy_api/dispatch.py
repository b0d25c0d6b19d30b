"""Finds what implements a NumPy function, and passes it the arguments of a call.

An implementation takes NumPy's required parameters by position, and the optional ones that it
supports under NumPy's names. So its signature says which options work, and any other is an error
unless it has NumPy's default. `out=` is handled here for all of them.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter, Signature
from typing import Any, TypeVar

import numpy as np

from outboard._src import ops
from outboard._src.eager.tensor import EagerTensor
from outboard._src.tensor import Tensor, entered, executor_for, first_tensor, operation
from outboard._src.tracing.source import user_line
from outboard._src.tracing.trace import current_trace
from outboard._src.tracing.updates import eager_updates
from outboard_protocol.errors import ShapeError, UnsupportedError

_Implementation = TypeVar("_Implementation", bound=Callable[..., Any])

_implementations: dict[Callable[..., Any], Callable[..., Any]] = {}

# These options choose an algorithm or a class, and change no value. All our sorts are stable.
_HINTS = frozenset({"kind", "optimize", "overwrite_input", "stable", "subok"})


def implements(*functions: Callable[..., Any]) -> Callable[[_Implementation], _Implementation]:
    """Register the decorated function as the implementation of these NumPy functions."""

    def register(implementation: _Implementation) -> _Implementation:
        _implementations.update(dict.fromkeys(functions, operation(implementation)))
        return implementation

    return register


def implement_by_name(*functions: Callable[..., Any]) -> None:
    """Register the operations that have the names and the parameters of these functions."""
    for function in functions:
        implements(function)(getattr(ops, function.__name__))


def call_function(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    name = f"{function.__module__}.{function.__name__}"
    if function not in _implementations:
        raise unsupported(name)
    operands, options = _split_arguments(function, args, kwargs)
    out = options.pop("out", None)
    if out is None:
        return call_with(name, _implementations[function], operands, options)
    require_writable(name, out)
    with entered(executor_for([out])):  # `out` may be the only tensor in the call.
        return store(name, out, call_with(name, _implementations[function], operands, options))


def call_with(
    name: str, implementation: Callable[..., Any], operands: Sequence[Any], options: dict[str, Any]
) -> Any:
    """Call an implementation, or raise if it lacks one of the options."""
    parameters = _signature(implementation).parameters
    if not any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters.values()):
        options = {option: value for option, value in options.items() if option not in _HINTS}
        for option in options:
            if option not in parameters:
                raise unsupported(f"{name} with this `{option}`")
    return implementation(*operands, **options)


def as_tensors(*operands: Any) -> list[Tensor]:
    """Convert operands to tensors. Python's floats keep their digits beside a float64 tensor."""
    partner = first_tensor(operands)

    def as_tensor(operand: Any) -> Tensor:
        tensor = ops.asarray(operand)
        if partner is None or not isinstance(operand, float | list | tuple):
            return tensor
        is_rounded = tensor.dtype == np.float32 and partner.dtype == np.float64
        return ops.asarray(operand, np.float64) if is_rounded else tensor

    return list(map(as_tensor, operands))


def store(name: str, target: Any, result: Tensor) -> Tensor:
    """Write a result into a call's output tensor, which `require_writable` has accepted."""
    if result.shape != target.shape:
        raise ShapeError(
            f"{name} at {user_line()}: a result of shape {result.shape} does not fit into a "
            f"tensor of shape {target.shape}"
        )
    return target._update(result)


def require_writable(name: str, target: Any) -> None:
    if current_trace() or eager_updates.get() or not isinstance(target, EagerTensor):
        raise UnsupportedError(
            f"at {user_line()}: {name} can write only into an eager tensor, outside a function; "
            "assign its result instead, as in `a = a + x` for `a += x`"
        )
    if target.blob:
        raise UnsupportedError(
            f"at {user_line()}: {name} would change only a copy of the blob; assign its result "
            "to ws[name] instead"
        )


def unsupported(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"at {user_line()}: {what} cannot run on the server; to compute it on the host, with no "
        "gradient, give it x.numpy() or what a function has returned"
    )


_signature = functools.cache(inspect.signature)


@functools.cache
def _numpy_signature(function: Callable[..., Any]) -> Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # Before NumPy 2.4, functions that are written in C have no signature.
        return inspect.signature(_implementations[function])


def _split_arguments(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Return a call's operands and, by name, the options that differ from their defaults."""
    signature = _numpy_signature(function)
    try:
        arguments = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        raise unsupported(f"numpy.{function.__name__} with these arguments ({error})") from None
    operands: list[Any] = []
    options: dict[str, Any] = {}
    for name, value in arguments.items():
        parameter = signature.parameters[name]
        if parameter.kind is Parameter.VAR_POSITIONAL:
            operands += value
        elif parameter.kind is Parameter.VAR_KEYWORD:
            options |= value
        elif parameter.kind is Parameter.POSITIONAL_ONLY or parameter.default is Parameter.empty:
            operands.append(value)
        elif not _is_default(value, parameter.default):
            options[name] = value
    return operands, options


def _is_default(value: Any, default: Any) -> bool:
    """Compare with a default, avoiding `==` on a tensor or an array, which compares elements."""
    return value is default or (np.isscalar(value) and value == default)
