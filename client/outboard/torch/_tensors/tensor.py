"""The class of the device's tensors."""

from __future__ import annotations

from typing import Any

import torch

from outboard.torch._lazy import dtypes
from outboard.torch._lazy.values import Layout, Storage

NAME = "outboard"
# PyTorch keeps this device type for others to name. It has to be named before it is used.
torch.utils.rename_privateuse1_backend(NAME)
DEVICE = torch.device(NAME, 0)


class RemoteTensor(torch.Tensor):
    """A tensor whose elements are on the server. `_device` gives it its `__torch_dispatch__`."""

    _storage: Storage
    _layout: Layout
    _offset: int

    # Without this, PyTorch would call back into Python twice for each operator.
    __torch_function__ = torch._C._disabled_torch_function_impl

    @property
    def data(self) -> torch.Tensor:
        return torch._C.TensorBase.data.__get__(self)

    @data.setter
    def data(self, other: torch.Tensor) -> None:
        """Become a view of `other`. PyTorch itself would copy only the metadata."""
        torch._C.TensorBase.data.__set__(self, other)
        self._storage, self._layout, self._offset = other._storage, other._layout, other._offset

    # These two make `Module.to` swap each parameter's contents, and so keep tied weights tied.

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return [], (self._storage, self._layout, self._offset)

    @staticmethod
    def __tensor_unflatten__(inner: Any, parts: Any, shape: Any, strides: Any) -> RemoteTensor:
        return view_of(*parts)


_wrap = torch.Tensor._make_wrapper_subclass


def view_of(storage: Storage, layout: Layout, offset: int = 0) -> RemoteTensor:
    dtype, shape, strides = layout
    tensor = _wrap(RemoteTensor, shape, strides, offset, None, dtype, torch.strided, DEVICE)
    tensor._storage, tensor._layout, tensor._offset = storage, layout, offset
    return tensor


def empty(layout: Layout) -> RemoteTensor:
    dtypes.to_numpy(layout.dtype)  # This refuses a dtype that the server lacks.
    whole = layout if layout.is_dense else Layout.contiguous(layout.dtype, (layout.span,))
    return view_of(Storage(whole), layout)
