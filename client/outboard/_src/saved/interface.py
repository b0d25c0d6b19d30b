"""A function's nested arguments and results as Tree messages."""

import collections
import functools
import itertools
import json
from collections.abc import Iterator
from typing import Any

from outboard._src.tensor import Tensor
from outboard._src.trace_cache.calls import Fed
from outboard._src.tracing import trees
from outboard_protocol import wire
from outboard_protocol.errors import InvalidArgumentError
from outboard_protocol.v1 import functions_pb2 as pb


def encode_argument(leaf: Any) -> pb.Tree:
    if not isinstance(leaf, Fed):
        return _encode_fixed(leaf.value)
    return pb.Tree(weak_float=True) if leaf.weak else pb.Tree(tensor=wire.encode_spec(leaf.spec))


def encode_result(leaf: Any) -> pb.Tree:
    return pb.Tree(tensor={}) if leaf is Tensor else _encode_fixed(leaf)


def _encode_fixed(value: Any) -> pb.Tree:
    try:
        return pb.Tree(fixed=json.dumps(value))
    except TypeError:
        raise InvalidArgumentError(f"a saved function cannot take or give {value!r:.80}") from None


def encode_tree(structure: trees.Structure, leaves: Iterator[pb.Tree]) -> pb.Tree:
    if structure is None:
        return next(leaves)
    items = [encode_tree(child, leaves) for child in structure.children]
    if structure.keys is not None:
        keys = (
            encode_tree(shape, map(_encode_fixed, parts))
            for parts, shape in map(trees.flatten, structure.keys)
        )
        return pb.Tree(dict={"items": itertools.chain(*zip(keys, items, strict=True))})
    if structure.kind is list:
        return pb.Tree(list={"items": items})
    return pb.Tree(tuple={"items": items, "names": getattr(structure.kind, "_fields", ())})


def decode_tree(tree: pb.Tree) -> Any:
    """Return nested Python values, in which a Tree message stands for each tensor."""
    match kind := tree.WhichOneof("kind"):
        case "fixed":
            return json.loads(tree.fixed)
        case "tuple" | "list" | "dict":
            items = [decode_tree(item) for item in getattr(tree, kind).items]
            if kind == "dict":
                return dict(zip(items[::2], items[1::2], strict=False))
            if len(names := tuple(tree.tuple.names)) == len(items) > 0:
                return _named_tuple(names, items)
            return items if kind == "list" else tuple(items)
    return tree


def _named_tuple(names: tuple[str, ...], items: list[Any]) -> Any:
    return _class_with(names)(*items)


@functools.lru_cache(256)
def _class_with(names: tuple[str, ...]) -> type:
    """The names are another user's text. Any that is no identifier becomes its position."""
    # With this, `multiprocessing` can send a result, though it cannot import the class.
    members = {"__reduce__": lambda self: (_named_tuple, (names, list(self))), "__slots__": ()}
    return type("NamedTuple", (collections.namedtuple("NamedTuple", names, rename=True),), members)
