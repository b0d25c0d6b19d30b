"""Storages as PyTorch knows them, through which tensors share memory, and are saved."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import numpy as np
import torch

from outboard.torch._lazy import dtypes, record, sending
from outboard.torch._lazy.values import Layout, Storage, Value
from outboard.torch._ops.lowering import aten, performs, unsupported
from outboard.torch._tensors import access
from outboard.torch._tensors.tensor import (
    DEVICE,
    NAME,
    RemoteTensor,
    method,
    view_of,
)

_BATCH_BYTES = 256 << 20  # Saving fetches storages together, up to about this much.

# Libraries tell by addresses which tensors share memory. Ours lie far apart, and nothing is there.
_new_addresses = itertools.count(1 << 60, 1 << 38)
_freed_addresses: list[int] = []
_addresses: weakref.WeakKeyDictionary[Storage, int] = weakref.WeakKeyDictionary()
_handles: weakref.WeakValueDictionary[Storage, RemoteStorage] = weakref.WeakValueDictionary()
being_saved: weakref.WeakKeyDictionary[RemoteStorage, None] = weakref.WeakKeyDictionary()


class RemoteStorage(torch.UntypedStorage):
    """Stands for one of our storages.

    To PyTorch's C++ it is on the meta device, so that nothing there reaches for its memory.
    """

    device = DEVICE
    remote: Storage
    fetched: np.ndarray | None = None  # These contents came with another's, and wait to be saved.
    loaded: torch.UntypedStorage | None = None  # These bytes wait for a tensor to give their dtype.
    unread: torch.UntypedStorage

    def data_ptr(self) -> int:
        return _address_of(self.remote) if self.nbytes() else 0

    def cpu(self) -> torch.UntypedStorage:
        if self.loaded is not None:
            return self.loaded
        with record.lock:
            if self.fetched is None:
                _fetch(self)
            array, self.fetched = self.fetched, None
        assert array is not None
        in_memory_order = np.array(array.transpose(self.remote.layout.order), order="C")
        return dtypes.as_cpu_tensor(in_memory_order).untyped_storage()

    def clone(self) -> RemoteStorage:
        with record.lock:
            twin = Storage(self.remote.layout)
            twin.assign(record.node("onnx.Identity", _value_of(self.remote)))
        return handle_of(twin)

    def __reduce__(self) -> Any:
        return self.cpu().__reduce__()

    def _write_file(self, *args: Any) -> None:
        self.cpu()._write_file(*args)

    def _set_from_file(self, *args: Any) -> None:
        """The old format's tensors are made first, and their shared bytes are read afterwards."""
        self.unread._set_from_file(*args)

    def share_memory_(self) -> RemoteStorage:
        return self  # As for CUDA, this does nothing.

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise unsupported("an operation on a storage's bytes")

    copy_ = fill_ = resize_ = _byteswap = __getitem__ = __setitem__ = _refuse

    def __repr__(self) -> str:
        return f"[torch.storage.UntypedStorage(device={DEVICE}) of size {self.nbytes()}]"


def handle_of(storage: Storage) -> RemoteStorage:
    size = storage.layout.size * storage.layout.dtype.itemsize
    if (handle := _handles.get(storage)) is None or handle.nbytes() != size:
        handle = _handles[storage] = RemoteStorage(size, device="meta")
        handle.remote = storage
    return handle


def _address_of(storage: Storage) -> int:
    with record.lock:
        if storage not in _addresses:
            address = _freed_addresses.pop() if _freed_addresses else next(_new_addresses)
            _addresses[storage] = address
            weakref.finalize(storage, _freed_addresses.append, address)
        return _addresses[storage]


def _value_of(storage: Storage) -> Value:
    return access.read(view_of(storage, storage.layout))


def _fetch(handle: RemoteStorage) -> None:
    """Fetch a storage. If it is being saved, those that follow it come in the same round trip."""
    batch, room = [handle], _BATCH_BYTES - handle.nbytes()
    if handle in being_saved:
        del being_saved[handle]
        for other in list(being_saved):
            if (room := room - other.nbytes()) < 0:
                break
            batch.append(other)
            del being_saved[other]
    arrays = sending.fetch_all([_value_of(each.remote) for each in batch])
    for each, array in zip(batch, arrays, strict=True):
        each.fetched = array


@method
def untyped_storage(self: RemoteTensor) -> RemoteStorage:
    return handle_of(self._storage)


@method
def data_ptr(self: RemoteTensor) -> int:
    return self.untyped_storage().data_ptr() + self._offset * self.itemsize if self.numel() else 0


@performs(aten.is_set_to.default)
def is_set_to(x: torch.Tensor, other: torch.Tensor) -> bool:
    places = [(t.data_ptr(), t.shape, t.stride()) for t in (x, other)]
    return x.device == other.device and places[0] == places[1]


@performs(aten.set_.source_Storage, aten.set_.source_Storage_storage_offset)
def set_(x: RemoteTensor, source: Any, offset: int = 0, size: Any = None, stride: Any = ()) -> Any:
    if not isinstance(source, RemoteStorage):
        raise RuntimeError(f"a tensor on {DEVICE} cannot be set to a storage on {source.device}")
    shape = (source.nbytes() // x.itemsize,) if size is None else tuple(size)
    layout = Layout.contiguous(x.dtype, shape)
    layout = layout._replace(strides=tuple(stride) or layout.strides)
    if source.loaded is not None:
        _give_dtype(source, layout)
    if x.itemsize != source.remote.layout.dtype.itemsize:
        raise unsupported("set_", "with a storage whose elements have another size")
    x.data = view_of(source.remote, layout, offset)
    return x


def _give_dtype(handle: RemoteStorage, first: Layout) -> None:
    """Make loaded bytes a storage's value. Usually the first tensor on them is all of them."""
    count = handle.nbytes() // first.dtype.itemsize
    is_all = first.is_dense and first.size == count
    whole = handle.remote.layout = first if is_all else Layout.contiguous(first.dtype, (count,))
    tensor = torch.empty(0, dtype=whole.dtype, device="cpu")
    tensor.set_(handle.loaded, 0, whole.shape, whole.strides)
    handle.remote.assign(Value(dtypes.as_array(tensor)))
    handle.loaded = None


def _new_storage(cls: type, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's own would crash, since the device has no allocator."""
    if str(kwargs.get("device")).startswith(NAME):
        raise unsupported("UntypedStorage", "without a tensor")
    return torch._C.StorageBase.__new__(cls, *args, **kwargs)


def install() -> None:
    torch.UntypedStorage.__new__ = staticmethod(_new_storage)
