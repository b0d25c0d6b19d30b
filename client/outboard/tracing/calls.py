"""The arguments of one call, split into what is fed and what a trace is specific to."""

import enum
import inspect
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from outboard import wire
from outboard.errors import Error, InvalidArgumentError
from outboard.tensor import Tensor
from outboard.tracing import trees
from outboard.tracing.trace import Trace

_STATIC = (bool, int, str, type(None), np.dtype, type, enum.Enum)


class _Static(NamedTuple):
    kind: type  # since True == 1
    value: Hashable


class _Fed(NamedTuple):
    spec: wire.TensorSpec
    weak: bool


class Call(NamedTuple):
    keywords: tuple[str, ...]  # the names of the last arguments
    structures: tuple[trees.Structure, ...]  # one for each argument
    leaves: tuple[_Static | _Fed, ...]
    feeds: list[np.ndarray]

    @classmethod
    def of(cls, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Call":
        flattened = [trees.flatten(argument) for argument in (*args, *kwargs.values())]
        leaves: list[_Static | _Fed] = []
        feeds = []
        for value in (value for values, _ in flattened for value in values):
            if isinstance(value, _STATIC):
                leaves.append(_Static(type(value), value))
            else:
                weak = isinstance(value, float)
                feeds.append(feed := np.asarray(value) if weak else _as_feed(value))
                leaves.append(_Fed(wire.TensorSpec(wire.as_dtype(feed.dtype), feed.shape), weak))
        structures = tuple(structure for _, structure in flattened)
        return cls(tuple(kwargs), structures, tuple(leaves), feeds)

    @property
    def signature(self) -> Hashable:
        return self.keywords, self.structures, self.leaves

    def record(self, function: Callable[..., Any], trace: Trace) -> Any:
        """Call `function` with an input of the trace in place of each feed."""
        count = len(self.structures) - len(self.keywords)
        names = [*_positional_names(function, count, self.keywords), *self.keywords]
        paths = itertools.chain.from_iterable(map(trees.paths, self.structures, names))
        stand_ins = (
            leaf.value if isinstance(leaf, _Static) else Tensor(trace, trace.add_input(path, *leaf))
            for leaf, path in zip(self.leaves, paths, strict=True)
        )
        arguments = [trees.unflatten(structure, stand_ins) for structure in self.structures]
        return function(
            *arguments[:count], **dict(zip(self.keywords, arguments[count:], strict=True))
        )


def _positional_names(
    function: Callable[..., Any], count: int, keywords: Sequence[str]
) -> list[str]:
    try:
        bound = inspect.signature(function).bind(*range(count), **dict.fromkeys(keywords))
    except TypeError as error:
        raise InvalidArgumentError(f"{getattr(function, '__name__', '')}(): {error}") from None
    named = {position: name for name, position in bound.arguments.items() if type(position) is int}
    return [named.get(position, f"args[{position}]") for position in range(count)]


def _as_feed(value: Any) -> np.ndarray:
    try:
        array = wire.as_array(value)
    except Error as error:
        raise type(error)(f"an argument of type {type(value).__name__}: {error}") from None
    wire.check_shape(array.shape)
    return array
