"""Operators that allocate, copy and rebind memory."""

from typing import Any

import torch
from torch._prims_common import suggest_memory_format

from outboard.torch._lazy import lines
from outboard.torch._lazy.values import Layout, Value
from outboard.torch._ops.lowering import (
    Number,
    Tensor,
    aten,
    cast,
    expects,
    lowers,
    node,
    performs,
    prims,
)
from outboard.torch._ops.whole import composes
from outboard.torch._tensors import access
from outboard.torch._tensors.tensor import DEVICE, RemoteTensor, empty, tracked, view_of
from outboard_protocol.errors import InvalidArgumentError


@performs(aten.empty.memory_format)
def empty_tensor(size: list[int], **options: Any) -> Tensor:
    return empty(Layout.of(torch.empty(size, **_on_meta(options))))


@performs(aten.empty_strided.default)
def empty_strided(size: list[int], stride: list[int], **options: Any) -> Tensor:
    return empty(Layout.of(torch.empty_strided(size, stride, **_on_meta(options))))


def _on_meta(options: dict[str, Any]) -> dict[str, Any]:
    if (device := options.get("device") or DEVICE).index:
        raise InvalidArgumentError(f"at {lines.current()}: there is no {device}, only {DEVICE}")
    return options | {"device": "meta", "pin_memory": None}


@performs(aten.copy_.default, prims.copy_to.default)
def copy_into(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(target, RemoteTensor):
        return target.copy_(access.to_cpu(source))
    if not isinstance(source, RemoteTensor):
        access.overwrite(target, access.from_cpu(source.expand(target.shape), target.dtype))
        return target
    if source.shape != target.shape:
        source = source.expand(target.shape)
    access.write(target, node("onnx.Cast", source, to=target.dtype))
    return target


@performs(aten.copy.default)
def copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return torch.empty_like(target).copy_(source)


@performs(aten._copy_from.default)
def copy_from(source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    return copy_into(target, source)


@performs(aten._to_copy.default)
def move(x: Tensor, *, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    if device is None or (device.type == DEVICE.type and not device.index):
        return NotImplemented
    moved = torch.empty_like(x, device=device, **options)
    return moved if moved.is_meta else moved.copy_(x)


@lowers(aten._to_copy, aten.clone, prims.convert_element_type, prims.clone)
def convert(x: Tensor, *_: Any, **__: Any) -> Value:
    return node("onnx.Cast", x, to=expects().dtype)


@lowers(aten.fill, numbers=True)
def fill(x: Tensor, value: Tensor | Number) -> Value:
    return node("outboard.BroadcastTo", cast(value, x.dtype), x.shape)


@performs(aten.fill_.Scalar, aten.fill_.Tensor)
def fill_expanded(x: RemoteTensor, value: Any) -> Any:
    """Of all writes, PyTorch lets only this one go to a tensor whose elements share places."""
    _, shape, strides = x._layout
    distinct = [n if stride else min(n, 1) for n, stride in zip(shape, strides, strict=True)]
    if tuple(distinct) == shape:
        return NotImplemented
    x.as_strided(distinct, strides).fill_(value)
    return x


@performs(aten.zero_.default)
def zero_(x: Tensor) -> Tensor:
    return x.fill_(0)


@performs(aten._local_scalar_dense.default)
def item(x: RemoteTensor) -> Any:
    return access.to_cpu(x).item()


@performs(aten.resize_.default)
def resize_(x: RemoteTensor, size: list[int], *, memory_format: Any = None) -> Tensor:
    if list(x.shape) == size and memory_format is None:
        return x
    storage = x._storage
    layout = Layout.of(torch.empty(size, dtype=x.dtype, device="meta", memory_format=memory_format))
    if (missing := x._offset + layout.size - storage.layout.size) > 0:
        if storage.blob:
            raise RuntimeError(f"resize_ at {lines.current()}: a persistent tensor cannot grow")
        whole = Layout.contiguous(storage.layout.dtype, (storage.layout.size,))
        old = access.read(view_of(storage, whole)) if storage.value and whole.size else None
        grown = Layout.contiguous(whole.dtype, (whole.size + missing,))
        storage.layout, storage.value = grown if old or x._offset else layout, None
        if old:
            storage.assign(node("onnx.Pad", old, torch.Size([0, missing])))
    x.data = view_of(storage, layout, x._offset)
    return x


@performs(aten.resize_as_.default)
def resize_as_(x: RemoteTensor, other: Tensor, *, memory_format: Any = None) -> Tensor:
    if memory_format == torch.preserve_format:
        memory_format = suggest_memory_format(other)
    return resize_(x, list(other.shape), memory_format=memory_format)


@performs(aten.set_.default)
def set_to_nothing(x: Tensor) -> Tensor:
    return set_(x, x.new_empty(0))


@composes(aten.set_.source_Tensor_storage_offset, always=True)
def set_to_place(x: Tensor, source: Tensor, offset: int, size: Any, stride: Any = ()) -> Tensor:
    """PyTorch's own would pass on the storage of the wrapper, which is not ours."""
    stride = stride or Layout.contiguous(x.dtype, tuple(size)).strides
    return tracked(x.set_, source.as_strided(size, stride, source.storage_offset() + offset))


@performs(aten.set_.source_Tensor)
def set_(x: Tensor, source: Tensor) -> Tensor:
    x.data = source
    return x
