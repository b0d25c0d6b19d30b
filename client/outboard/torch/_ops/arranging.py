"""Operators that join, pad, repeat and reorder elements."""

import functools
import itertools
from typing import Any

import torch
from torch._C import DispatchKey
from torch._ops import OpOverloadPacket

from outboard.torch._lazy.values import Value
from outboard.torch._ops.lowering import (
    Tensor,
    aten,
    cast,
    expects,
    gradients,
    lowers,
    node,
    performs,
    prims,
    refuse_unless,
)
from outboard.torch._tensors.tensor import RemoteTensor


@lowers(aten.cat.default, prims.cat)
def concatenate(parts: list[Tensor], dim: int = 0) -> Value:
    # An empty vector may be joined to tensors of any rank.
    kept = [part.to(expects().dtype) for part in parts if part.ndim == expects().ndim]
    return node("onnx.Concat", *kept, axis=dim)


@lowers(aten.flip, prims.rev)
def flip(x: Tensor, dims: list[int]) -> Value:
    flipped = {dim % max(1, x.ndim) for dim in dims}
    return node("outboard.Index", x, key=["::-1" if k in flipped else "::" for k in range(x.ndim)])


@lowers(aten.tril)
def lower_triangle(x: Tensor, diagonal: int = 0) -> Value:
    return node("onnx.Trilu", x, diagonal, upper=False)


@lowers(aten.triu)
def upper_triangle(x: Tensor, diagonal: int = 0) -> Value:
    return node("onnx.Trilu", x, diagonal, upper=True)


@lowers(aten.constant_pad_nd)
def pad(x: Tensor, widths: list[int], value: float = 0) -> Value:
    # PyTorch lists both widths of each axis from the last back, and ONNX all the first ones first.
    pairs = [*widths, *[0] * (2 * x.ndim - len(widths))]
    ordered = pairs[-2::-2] + pairs[::-2]
    added, cropped = (torch.Size(max(0, sign * n) for n in ordered) for sign in (1, -1))
    return node("onnx.Pad", x, node("onnx.Sub", added, cropped), cast(value, x.dtype))


def _unpadded(op: OpOverloadPacket, grad: Tensor, x: Tensor, widths: list[int]) -> Value:
    return gradients(lambda x: op(x, widths), [x], grad)[0]


for _mode, _rank in itertools.product(("reflection", "replication"), (1, 2, 3)):
    _name = f"{_mode}_pad{_rank}d"
    lowers(getattr(aten, f"{_name}_backward"))(functools.partial(_unpadded, getattr(aten, _name)))


def _with_view_replaced(view: OpOverloadPacket, x: Tensor, part: Tensor, *args: Any) -> Tensor:
    result = x.clone()
    selected = view(result, *args)
    need = f"a source of the shape {list(selected.shape)}, not {list(part.shape)}"
    refuse_unless(selected.shape == part.shape, f"{view.__name__}_scatter", need)
    selected.copy_(part)
    return result


def _view_gradient(view: OpOverloadPacket, grad: Tensor, shape: list[int], *args: Any) -> Value:
    """The server pads with zeros, which fuses with its neighbours, unlike a write to a view."""
    return gradients(lambda x: view(x, *args), [grad.new_empty(shape)], grad)[0]


for _name in ("diagonal", "select", "slice"):
    _view = getattr(aten, _name)
    lowers(getattr(aten, f"{_name}_scatter"))(functools.partial(_with_view_replaced, _view))
    lowers(getattr(aten, f"{_name}_backward"))(functools.partial(_view_gradient, _view))


@performs(aten.as_strided_scatter.default)
def as_strided_scatter(x: RemoteTensor, part: Tensor, *placement: Any) -> Tensor:
    memory = x.as_strided([x._storage.layout.size], [1], 0).clone()
    result = memory.as_strided(x.shape, x.stride(), x.storage_offset())
    result.as_strided(*placement).copy_(part)
    return result


# PyTorch's kernels for these take a view and clone it. `as_strided` needs the real storage.
for _op in (
    aten._reshape_alias_copy.default, aten.as_strided_copy.default, aten.detach_copy.default,
    aten.lift_fresh_copy.default, aten.select_copy.int, aten.slice_copy.Tensor,
    aten.split_copy.Tensor, aten.view_copy.default,
):  # fmt: skip
    performs(_op)(functools.partial(_op._op_dk, DispatchKey.CompositeExplicitAutogradNonFunctional))
