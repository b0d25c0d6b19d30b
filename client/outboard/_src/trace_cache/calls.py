"""The arguments of one call, split into the graph's inputs and the key of its trace."""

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
    kind: type  # It tells True from 1, which are equal.
    value: Hashable


class Fed(NamedTuple):
    spec: wire.TensorSpec
    weak: wire.Weakness


class TraceKey(NamedTuple):
    """All that a trace may be specific to, apart from the function's enclosing scope."""

    keywords: tuple[str, ...]  # the names of the last arguments
    structures: tuple[trees.Structure, ...]  # one for each argument
    leaves: tuple[Static | Fed, ...]
    modes: Modes

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shapes of the arguments that are inputs of the graph."""
        return [leaf.spec.shape for leaf in self.leaves if isinstance(leaf, Fed)]

    def without_lengths(self) -> Hashable:
        """Return what all keys share that differ from this one only in their lengths."""
        leaves = [
            (leaf.spec.dtype, len(leaf.spec.shape), leaf.weak) if isinstance(leaf, Fed) else leaf
            for leaf in self.leaves
        ]
        return self.keywords, self.structures, tuple(leaves), self.modes

    def names(self, function: Callable[..., Any]) -> list[str]:
        """Return the names of the parameters that the arguments go to."""
        count = len(self.structures) - len(self.keywords)
        return [*_positional_names(function, count, self.keywords), *self.keywords]

    def record(self, function: Callable[..., Any], trace: Trace) -> Any:
        """Call `function` with an input of the trace in place of each feed."""
        count, names = len(self.structures) - len(self.keywords), self.names(function)
        paths = itertools.chain.from_iterable(map(trees.paths, self.structures, names))
        stand_ins = (
            leaf.value
            if isinstance(leaf, Static)
            else TracedTensor(trace, trace.add_argument(path, *leaf))
            for leaf, path in zip(self.leaves, paths, strict=True)
        )
        arguments = [trees.unflatten(structure, stand_ins) for structure in self.structures]
        return function(
            *arguments[:count], **dict(zip(self.keywords, arguments[count:], strict=True))
        )


class Call(NamedTuple):
    """A function's arguments, split into what decides its trace and what is sent with a step."""

    key: TraceKey
    inputs: list[np.ndarray | Held]

    @classmethod
    def of(cls, remote: RemoteWorkspace, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Call":
        values: list[Any] = []
        structures = tuple([trees.gather(tree, values) for tree in (*args, *kwargs.values())])
        leaves: list[Static | Fed] = []
        inputs: list[np.ndarray | Held] = []
        for value in values:
            is_array = type(value) is np.ndarray
            if not is_array and isinstance(value, STATIC):
                leaves.append(Static(type(value), value))
            elif isinstance(value, EagerTensor):
                value.require_usable_in(remote)
                inputs.append(value._held)
                leaves.append(Fed(value._held.spec, _STRONG))
            else:
                try:
                    feed, weak = (value, _STRONG) if is_array else wire.as_operand(value)
                    leaves.append(_fed(feed.dtype, feed.shape, weak))
                except Error as error:
                    kind = type(value).__name__
                    raise type(error)(f"an argument of type {kind}: {error}") from None
                inputs.append(feed)
        modes = current_modes.get()
        if modes.random_owner or not modes.tracks_gradients:
            # An eager caller's no_grad() is not meant for the gradients within a function.
            modes = modes._replace(tracks_gradients=True, random_owner="")
        return cls(TraceKey(tuple(kwargs), structures, tuple(leaves), modes), inputs)


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # Many functions that are written in C have none.
        return inspect.signature(lambda *args, **kwargs: None)


def _positional_names(
    function: Callable[..., Any], count: int, keywords: Sequence[str]
) -> list[str]:
    try:
        bound = signature_of(function).bind(*range(count), **dict.fromkeys(keywords))
    except TypeError as error:
        raise InvalidArgumentError(f"{getattr(function, '__name__', '')}(): {error}") from None
    named = {position: name for name, position in bound.arguments.items() if type(position) is int}
    return [named.get(position, f"args[{position}]") for position in range(count)]


@functools.lru_cache(1024)
def _fed(dtype: np.dtype, shape: tuple[int, ...], weak: wire.Weakness) -> Fed:
    wire.check_shape(shape)
    return Fed(wire.TensorSpec(wire.as_dtype(dtype), shape), weak)
