"""Copies, pickles, saves and loads tensors.

A file says that its tensors were on the CPU, so it opens without Outboard.
"""

import copy
from collections import OrderedDict
from typing import Any

import torch

from outboard.torch._device.storages import RemoteStorage, being_saved, handle_of
from outboard.torch._lazy.values import Layout, Storage
from outboard.torch._tensors.tensor import (
    NAME,
    RemoteTensor,
    attributes_of,
    method,
    view_of,
)


@method
def __deepcopy__(self: RemoteTensor, memo: dict[int, Any]) -> RemoteTensor:
    if not self.is_leaf:
        return torch.Tensor.__deepcopy__(self, memo)  # This raises PyTorch's usual error.
    twin = view_of(copy.deepcopy(self.untyped_storage(), memo).remote, self._layout, self._offset)
    if isinstance(self, torch.nn.Parameter):
        twin = torch.nn.Parameter(twin, self.requires_grad)
    else:
        twin.requires_grad_(self.requires_grad).grad = copy.deepcopy(self.grad, memo)
    memo[id(self)] = twin
    twin.__dict__.update(copy.deepcopy(attributes_of(self), memo))
    return twin


@method
def __reduce_ex__(self: RemoteTensor, protocol: int) -> Any:
    attributes = attributes_of(self)
    hooks: dict[int, Any] = OrderedDict()  # PyTorch saves none either.
    if isinstance(self, torch.nn.Parameter):
        parts = self.data, self.requires_grad, hooks, attributes
        return torch._utils._rebuild_parameter_with_state, parts
    is_new = self.dtype in torch.storage._new_dtypes()  # Such a dtype has no class of storages.
    rebuild = torch._utils._rebuild_tensor_v3 if is_new else torch._utils._rebuild_tensor_v2
    storage = torch.TypedStorage(
        wrap_storage=self.untyped_storage(),
        dtype=torch.uint8 if is_new else self.dtype,
        _internal=True,
    )
    place = self._offset, tuple(self.shape), self.stride()
    arguments = storage, *place, self.requires_grad, hooks, *([self.dtype] if is_new else [])
    if attributes:
        return torch._tensor._rebuild_from_type_v2, (rebuild, torch.Tensor, arguments, attributes)
    return rebuild, arguments


def _tag(storage: Any) -> str | None:
    if not isinstance(storage, RemoteStorage):
        return None
    storage.fetched, being_saved[storage] = None, None
    return "cpu"


def _restore(storage: torch.UntypedStorage, location: str) -> RemoteStorage | None:
    if not location.startswith(NAME):
        return None
    torch.empty(0, device=location)  # This refuses a device that does not exist.
    handle = handle_of(Storage(Layout.contiguous(torch.uint8, (storage.nbytes(),))))
    if getattr(storage, "_torch_load_uninitialized", False):
        handle.loaded = handle.unread = storage
    else:
        handle.loaded = storage.clone()  # The bytes may be mapped from a file, which may change.
    return handle


def install() -> None:
    torch.serialization.register_package(1, _tag, _restore)
