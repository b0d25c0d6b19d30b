"""Binds storages to blobs. A bound storage is read from its blob, and each send assigns that."""

import weakref

from outboard.torch._lazy import dtypes, failures, record
from outboard.torch._lazy.values import Blob, Layout, Storage, Value
from outboard_protocol import limits, wire
from outboard_protocol.errors import Error

bound: weakref.WeakSet[Storage] = weakref.WeakSet()
foreign_workspaces: set[str] = set()  # The program has made tensors of these workspaces' blobs.


def spec_of(layout: Layout) -> wire.TensorSpec:
    return wire.TensorSpec(dtypes.to_numpy(layout.dtype), layout.shape)


def bind(storage: Storage, name: str) -> None:
    """Have the next send put a storage's value into a blob, unless it is there."""
    blob = Blob(limits.check_name(name, "blob"), spec_of(storage.layout))
    assert storage.value, "nothing has been written to the storage"
    place = storage.value.place
    if place is not None and not (type(place) is Blob and place == blob):
        storage.assign(record.node("onnx.Identity", storage.value))
    storage.blob = blob
    bound.add(storage)


def adopt(storage: Storage, name: str) -> None:
    """Bind a storage to a blob that has its dtype and shape, and drop its own value for that."""
    storage.blob, storage.value = Blob(name, spec_of(storage.layout)), None
    storage.assign(Value(storage.blob))
    bound.add(storage)


def release(storage: Storage) -> None:
    """Let a storage keep its value, whatever becomes of the blob after the next send."""
    storage.blob = None
    bound.discard(storage)
    if storage.value and type(storage.value.place) is Blob:
        storage.assign(record.node("onnx.Identity", storage.value))


def lose(storage: Storage, error: Error) -> None:
    """Leave a storage with no blob, and with an error in place of its value."""
    storage.value = None
    storage.assign(Value(failures.for_keeping(error)))
    release(storage)
