"""Default arguments for the helpers in `brew`: the model's, then those of `arg_scope` blocks."""

import contextlib
import contextvars
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from outboard_protocol.errors import InvalidArgumentError

Helper = Callable[..., Any]

# Scripts hand these to every helper alike, and only the helpers that name one have a use for it.
_AMBIENT = frozenset({
    "order", "is_test", "use_cudnn", "cudnn_exhaustive_search", "ws_nbytes_limit",
    "enable_tensor_core", "float16_compute",
})  # fmt: skip

_defaults: contextvars.ContextVar[Mapping[str, Mapping[str, Any]]] = contextvars.ContextVar(
    "arg_scope", default=types.MappingProxyType({})
)


@contextlib.contextmanager
def arg_scope(helpers: Helper | Iterable[Helper], **defaults: Any) -> Iterator[None]:
    """Set default arguments for these helpers, within the block. A call's own take precedence."""
    by_helper = dict(_defaults.get())
    for function in [helpers] if callable(helpers) else helpers:
        if not callable(function):
            raise InvalidArgumentError(f"arg_scope takes helpers such as brew.fc, not {function!r}")
        by_helper[function.__name__] = {**by_helper.get(function.__name__, {}), **defaults}
    token = _defaults.set(by_helper)
    try:
        yield
    finally:
        _defaults.reset(token)


def with_defaults(function: Helper) -> Helper:
    """Wrap `function(model, ...)` so that it gets the defaults that are in force."""
    parameters = inspect.signature(function).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())

    @functools.wraps(function)
    def call(model: Any, *args: Any, **kwargs: Any) -> Any:
        defaults = {k: v for k, v in model.arg_scope.items() if takes_any or k in parameters}
        defaults |= _defaults.get().get(function.__name__, {})
        for positional in list(parameters)[: 1 + len(args)]:
            defaults.pop(positional, None)
        return function(model, *args, **defaults | kwargs)

    return call


def helper(function: Helper) -> Helper:
    """Decorate a built-in helper, so that defaults it does not name stay out of its operator."""
    unused = _AMBIENT.difference(inspect.signature(function).parameters)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **{k: v for k, v in kwargs.items() if k not in unused})

    return with_defaults(call)
