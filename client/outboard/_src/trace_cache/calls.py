"""The arguments of one call, split into what is fed and what a trace is specific to."""

import enum
import functools
import inspect
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from outboard._src.eager.tensor import EagerTensor
from outboard._src.modes import Modes, current_modes
from outboard._src.tensor import TracedTensor
from outboard._src.tracing import trees
from outboard._src.tracing.trace import Trace
from outboard._src.transport.remote import RemoteWorkspace
from outboard._src.transport.session import Held
from outboard_protocol import wire
from outboard_protocol.errors import Error, InvalidArgumentError

STATIC = (bool, int, str, type(None), np.dtype, type, enum.Enum)
_STRONG = wire.Weakness.NONE


class Static(NamedTuple):
    kind: type  # since True == 1
    value: Hashable


class Fed(NamedTuple):
    spec: wire.TensorSpec
    weak: wire.Weakness


class Call(NamedTuple):
    keywords: tuple[str, ...]  # the names of the last arguments
    structures: tuple[trees.Structure, ...]  # one for each argument
    leaves: tuple[Static | Fed, ...]
    feeds: list[np.ndarray | Held]
    modes: Modes

    @classmethod
    def of(cls, remote: RemoteWorkspace, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Call":
        values: list[Any] = []
        structures = tuple([trees.gather(tree, values) for tree in (*args, *kwargs.values())])
        leaves: list[Static | Fed] = []
        feeds: list[np.ndarray | Held] = []
        for value in values:
            if type(value) is not np.ndarray and isinstance(value, STATIC):
                leaves.append(Static(type(value), value))
            elif isinstance(value, EagerTensor):
                value.require_workspace(remote)
                feeds.append(value._held)
                leaves.append(Fed(value._held.spec, _STRONG))
            else:
                is_float = isinstance(value, float)
                feed, weak = wire.as_operand(value) if is_float else (_as_feed(value), _STRONG)
                feeds.append(feed)
                leaves.append(_fed(feed.dtype, feed.shape, weak))
        modes = current_modes.get()
        if modes.stream_owner or not modes.tracks_gradients:
            # An eager caller's no_grad() is not meant for the gradients within a function.
            modes = modes._replace(tracks_gradients=True, stream_owner="")
        return cls(tuple(kwargs), structures, tuple(leaves), feeds, modes)

    @property
    def signature(self) -> Hashable:
        return self.keywords, self.structures, self.leaves, self.modes

    def names(self, function: Callable[..., Any]) -> list[str]:
        """Of the parameters that the arguments go to."""
        count = len(self.structures) - len(self.keywords)
        return [*_positional_names(function, count, self.keywords), *self.keywords]

    def record(self, function: Callable[..., Any], trace: Trace) -> Any:
        """Call `function` with an input of the trace in place of each feed."""
        count, names = len(self.structures) - len(self.keywords), self.names(function)
        paths = itertools.chain.from_iterable(map(trees.paths, self.structures, names))
        stand_ins = (
            leaf.value
            if isinstance(leaf, Static)
            else TracedTensor(trace, trace.add_input(path, *leaf))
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
        return wire.as_array(value)
    except Error as error:
        raise type(error)(f"an argument of type {type(value).__name__}: {error}") from None


@functools.lru_cache(1024)
def _fed(dtype: np.dtype, shape: tuple[int, ...], weak: wire.Weakness) -> Fed:
    wire.check_shape(shape)
    return Fed(wire.TensorSpec(wire.as_dtype(dtype), shape), weak)
