"""Takes arguments and results apart, into what differs between calls and what is fixed."""

import dataclasses
import enum
import types
from collections import UserDict, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from outboard._src.tracing.trees import Branch, Structure
from outboard.torch._lazy.values import Layout
from outboard.torch._tensors.tensor import RemoteTensor

_EQUAL_BY_VALUE = (
    int, str, bytes, range, frozenset, enum.Enum, np.generic, types.NoneType, types.EllipsisType,
    types.MethodType, torch.dtype, torch.device, torch.Size, np.dtype,
)  # fmt: skip
_WHOLE = (torch.nn.Module, torch.optim.Optimizer, type, types.ModuleType, *_EQUAL_BY_VALUE)
_LEAVES = (torch.Tensor, float, torch.SymFloat, torch.SymInt, *_WHOLE)
_MAX_DEPTH = 4  # Tensors are sought this deep within other objects than containers.


class Spec(NamedTuple):
    """What a recording assumes of a tensor that each call gives anew."""

    layout: Layout  # It is dense.
    is_on_cpu: bool
    requires_grad: bool
    is_leaf: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Spec":
        is_remote = isinstance(tensor, RemoteTensor)
        layout = tensor._layout if is_remote else Layout.of(tensor)
        if not (is_remote and layout == tensor._storage.layout) and not layout.is_dense:
            layout = Layout.contiguous(layout.dtype, layout.shape)
        return cls(layout, not is_remote, tensor.requires_grad, tensor.is_leaf)


class Fixed(NamedTuple):
    """A leaf for whose value a recording is made."""

    kind: type  # It tells True from 1, which are equal.
    value: Hashable


class Identity(NamedTuple):
    """Stands for an object that equals only itself, such as a module. It does not keep it alive."""

    id: int


def describe(leaf: Any, numbers: type | types.UnionType = float) -> Hashable:
    """Return all that a recording assumes of a leaf. Of the `numbers`, that is only their type."""
    if isinstance(leaf, torch.Tensor):
        return Identity(id(leaf)) if isinstance(leaf, torch.nn.Parameter) else Spec.of(leaf)
    if isinstance(leaf, numbers) and type(leaf) is not bool:
        return float if isinstance(leaf, float) else int
    return Fixed(type(leaf), leaf) if isinstance(leaf, _EQUAL_BY_VALUE) else Identity(id(leaf))


def varies(description: Hashable) -> bool:
    return not isinstance(description, Fixed | Identity)


def is_record(x: Any) -> bool:
    """Whether this argument is a dataclass that serves to hold tensors, as a batch does."""
    is_instance = dataclasses.is_dataclass(x) and not isinstance(x, _WHOLE)
    return is_instance and holds(x, lambda leaf: isinstance(leaf, torch.Tensor))


def holds(x: Any, is_sought: Callable[[Any], Any], depth: int = _MAX_DEPTH) -> bool:
    """Whether a value is one that is sought, or has one among its items or attributes."""
    if is_sought(x):
        return True
    if not depth or isinstance(x, _LEAVES) or callable(x):
        return False
    parts = x.values() if isinstance(x, Mapping) else x if isinstance(x, list | tuple) else None
    parts = getattr(x, "__dict__", {}).values() if parts is None else parts
    return any(holds(part, is_sought, depth - 1) for part in parts)


def flatten(tree: Any, opens: Callable[[Any], bool] = is_record) -> tuple[list[Any], Structure]:
    """Return the leaves and the structure. `opens` picks the objects to take apart by attribute."""
    leaves: list[Any] = []

    return leaves, _gather(tree, leaves, opens)


def _gather(x: Any, leaves: list[Any], opens: Callable[[Any], bool]) -> Structure:
    if not isinstance(x, _LEAVES):
        if isinstance(x, list | tuple):
            return Branch(type(x), None, tuple([_gather(item, leaves, opens) for item in x]))
        if (is_dict := isinstance(x, dict | UserDict)) or opens(x):
            items = x if is_dict else vars(x)
            children = [_gather(item, leaves, opens) for item in items.values()]
            return Branch(type(x), tuple(items), tuple(children))
    leaves.append(x)
    return None


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind: Any = structure.kind
    children = [unflatten(child, leaves) for child in structure.children]
    if structure.keys is None:
        return getattr(kind, "_make", kind)(children)  # Named tuples have `_make`.
    items: dict[Any, Any] = dict(zip(structure.keys, children, strict=True))
    if not issubclass(kind, Mapping):
        vars(instance := object.__new__(kind)).update(items)
        return instance
    if hasattr(kind, "__dataclass_fields__"):  # transformers' ModelOutput is both.
        return kind(**items)
    return items if kind is defaultdict else kind(items)


def containers(tree: Any) -> Iterator[Any]:
    """Yield the lists and dicts of an argument, and the attributes of its records, as dicts."""
    if isinstance(tree, list | dict | UserDict):
        yield tree
    if isinstance(tree, list | tuple | dict | UserDict):
        for part in tree.values() if isinstance(tree, Mapping) else tree:
            yield from containers(part)
    elif is_record(tree):
        yield from containers(vars(tree))
