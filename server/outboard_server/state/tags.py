"""Tagged tensors: the values that workspaces have in common, each of which is in memory once.

A fork or a restore tags the blobs that it copies. A tagged tensor never changes, so a write to its
blob makes a new tensor. Budgets count each tag once, however many workspaces hold it.
"""

import threading
import weakref
from collections.abc import Iterable

from outboard_server.execution.quotas.budget import Tag, Tags
from outboard_server.execution.residency import ManagedTensor

_lock = threading.Lock()
_in_memory = weakref.WeakValueDictionary[int | str, ManagedTensor]()  # by their tags' ids


def find(serial: int) -> ManagedTensor | None:
    return _in_memory.get(serial)


def in_memory(tags: Tags) -> set[ManagedTensor]:
    return {tensor for tag in tags if (tensor := _in_memory.get(tag.id))}


def tagged(tensor: ManagedTensor) -> ManagedTensor:
    """Tag a tensor, and return the one that all holders of its value are to use."""
    if not tensor.tag:
        tensor.share()
        tensor.tag = Tag(tensor.version.serial, tensor.nbytes)
    with _lock:
        return _in_memory.setdefault(tensor.tag.id, tensor)


def difference(
    gained: Iterable[ManagedTensor | None], lost: Iterable[ManagedTensor | None] = ()
) -> Tags:
    """Return how many more times each tag is held, after gaining and losing these tensors."""
    tags: dict[Tag, int] = {}
    for sign, tensors in (+1, gained), (-1, lost):
        for tensor in tensors:
            if tensor and (tag := tensor.tag):
                tags[tag] = tags.get(tag, 0) + sign
    return tags
