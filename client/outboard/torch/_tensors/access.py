"""Reads and writes tensors in terms of values, and copies them from and to the CPU."""

import numpy as np
import torch

from outboard.torch._lazy import dtypes, record, sending
from outboard.torch._lazy.values import Layout, Storage, Value
from outboard.torch._tensors import strides
from outboard.torch._tensors.tensor import RemoteTensor, empty


def is_whole(tensor: RemoteTensor) -> bool:
    """Whether the tensor's value is just its storage's."""
    return tensor._layout == tensor._storage.layout and not tensor._offset


def read(tensor: RemoteTensor) -> Value:
    storage, layout = tensor._storage, tensor._layout
    if is_whole(tensor):
        return storage.value or _initialise(storage)
    if 0 in layout.shape:
        return _zeros(layout)
    reader = strides.reader(storage.layout, layout, tensor._offset)
    return record.add(reader, [storage.value or _initialise(storage)])[0]


def write(tensor: RemoteTensor, value: Value) -> None:
    """Give a tensor the result of an instruction, which has its dtype and shape and no owner."""
    storage, layout = tensor._storage, tensor._layout
    if is_whole(tensor):
        storage.assign(value)
    elif 0 not in layout.shape:
        writer = strides.writer(storage.layout, layout, tensor._offset)
        old = [storage.value or _initialise(storage)] if writer.skeleton.arity > 1 else []
        storage.assign(record.add(writer, [value, *old])[0])


def overwrite(tensor: RemoteTensor, upload: Value) -> None:
    """Give a tensor contents from this machine. Only a new tensor can do without an instruction."""
    is_new = tensor._storage.value is None
    write(tensor, upload if is_new else record.node("onnx.Identity", upload))


def as_tensor(value: Value, dtype: torch.dtype, shape: tuple[int, ...]) -> RemoteTensor:
    """Return a contiguous tensor of a value that is known to have this dtype and shape."""
    tensor = empty(Layout.contiguous(dtype, tuple(shape)))
    tensor._storage.assign(record.node("onnx.Identity", value) if value.owner else value)
    return tensor


def from_cpu(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> Value:
    """Return a copy of a CPU tensor. It is uploaded with the first record that uses it."""
    copy = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device="cpu")
    return Value(dtypes.as_array(copy.copy_(tensor.detach())))


def to_cpu(tensor: RemoteTensor) -> torch.Tensor:
    """Return a contiguous CPU tensor of the contents. The caller must not change it."""
    if not tensor._layout.size:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    return dtypes.as_cpu_tensor(np.asarray(sending.fetch(read(tensor)), order="C"))


def _initialise(storage: Storage) -> Value:
    storage.assign(value := _zeros(storage.layout))
    return value


def _zeros(layout: Layout) -> Value:
    zero = record.node("onnx.Cast", 0, to=layout.dtype)
    return record.node("outboard.BroadcastTo", zero, torch.Size(layout.shape))
