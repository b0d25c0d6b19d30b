"""Nested tuples, lists and dicts, taken apart into leaves and a hashable structure."""

import copy
import numbers
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple


class Branch(NamedTuple):
    kind: type
    keys: tuple[Hashable, ...] | None
    children: tuple["Structure", ...]


Structure = Branch | None  # None stands for a leaf.


def is_numbers(value: Any) -> bool:
    """Whether this is a list that stands for an array, such as [[1, 2], [3, 4]]."""
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(item, numbers.Number) or is_numbers(item) for item in value)
    )


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, gather(tree, leaves)


def gather(node: Any, leaves: list[Any]) -> Structure:
    """Append a tree's leaves to a list, and return its structure."""
    if isinstance(node, dict):
        return Branch(dict, tuple(node), tuple([gather(child, leaves) for child in node.values()]))
    if isinstance(node, (tuple, list)) and not is_numbers(node):
        return Branch(type(node), None, tuple([gather(child, leaves) for child in node]))
    leaves.append(node)
    return None


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    """Build a tree from leaves. All its lists and dicts are new, so the caller may change them."""
    if structure is None:
        leaf = next(leaves)
        return copy.deepcopy(leaf) if isinstance(leaf, list) else leaf
    children = [unflatten(child, leaves) for child in structure.children]
    if structure.keys is not None:
        return dict(zip(structure.keys, children, strict=True))
    return getattr(structure.kind, "_make", structure.kind)(children)  # Named tuples have `_make`.


def paths(structure: Structure, name: str) -> Iterator[str]:
    """Yield a name for each leaf, such as "batch['image']"."""
    if structure is None:
        yield name
        return
    keys = structure.keys or range(len(structure.children))
    for key, child in zip(keys, structure.children, strict=True):
        yield from paths(child, f"{name}[{key!r}]")
