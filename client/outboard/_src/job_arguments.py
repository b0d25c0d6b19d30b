"""The arguments that a job was started with, in a form to show to people."""

import contextlib
import enum
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from outboard._src.saved import Handle
from outboard._src.saved.interface import decode_tree, encode_result, encode_tree
from outboard._src.trace_cache.calls import Static, TraceKey, signature_of
from outboard._src.tracing import trees
from outboard_protocol import wire
from outboard_protocol.errors import Error, InvalidArgumentError
from outboard_protocol.v1.functions_pb2 import Tree

_MAX_BYTES = 1024  # of one argument


def encode(key: TraceKey, body: Callable[..., Any], inputs: Iterable[Any]) -> Tree:
    """Describe a call's arguments and defaults, given the values of those leaves that are fed."""
    values = iter(inputs)
    leaves = (
        _plain(x.value) if isinstance(x, Static) else _fed(x.spec, next(values)) for x in key.leaves
    )
    arguments = [trees.unflatten(structure, leaves) for structure in key.structures]
    names = key.names(body)
    if isinstance(body, Handle):  # Its signature takes any arguments.
        by_position = body.parameters[: len(names) - len(key.keywords)]
        names[: len(by_position)] = by_position
    described = dict(zip(names, arguments, strict=True))
    for name, parameter in signature_of(body).parameters.items():
        if name not in described and parameter.default is not parameter.empty:
            described[name] = _default(parameter.default)
    return Tree(dict={"items": [_encode(item) for pair in described.items() for item in pair]})


def decode(tree: Tree) -> dict[str, Any]:
    leaves, structure = trees.flatten(decode_tree(tree) if tree.HasField("dict") else {})
    shown = (wire.decode_spec(x.tensor) if isinstance(x, Tree) else x for x in leaves)
    return dict(trees.unflatten(structure, shown))


def _plain(value: Any) -> Any:
    if isinstance(value, np.dtype | enum.Enum):
        return str(value)
    if isinstance(value, int | str | None):
        return value
    return value.__name__ if isinstance(value, type) else f"<{type(value).__name__}>"


def _fed(spec: wire.HasSpec, value: Any) -> Any:
    if isinstance(value, np.ndarray | float) and not spec.shape:
        return np.asarray(value).item()
    return Tree(tensor=wire.encode_spec(spec))


def _default(value: Any) -> Any:
    try:
        leaves, structure = trees.flatten(value)
        return trees.unflatten(structure, map(_default_leaf, leaves))
    except (TypeError, RecursionError):  # It has a constructor of its own, or contains itself.
        return _plain(value)


def _default_leaf(value: Any) -> Any:
    """Describe a leaf of a default as if it had been passed. Unlike those, it may be anything."""
    if isinstance(value, float | np.number | np.bool_ | np.ndarray) or trees.is_numbers(value):
        with contextlib.suppress(Error):
            array, _ = wire.as_operand(value)
            return _fed(array, array)
    return _plain(value)


def _encode(argument: Any) -> Tree:
    """Encode an argument or, if it is too large or a Tree cannot hold it, the start of its text."""
    leaves, structure = trees.flatten(argument)
    with contextlib.suppress(InvalidArgumentError):
        tree = encode_tree(
            structure, (x if isinstance(x, Tree) else encode_result(x) for x in leaves)
        )
        if tree.ByteSize() <= _MAX_BYTES:
            return tree
    shown = (wire.decode_spec(x.tensor) if isinstance(x, Tree) else x for x in leaves)
    return encode_result(f"{trees.unflatten(structure, shown)!s:.60}...")
