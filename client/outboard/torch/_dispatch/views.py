"""Operators that only change metadata, and so record nothing, and the rules of shared memory."""

from typing import Any

import torch
from torch._ops import OpOverload

from outboard.torch._dispatch import metas
from outboard.torch._dispatch.memos import Memo
from outboard.torch._lazy import lines
from outboard.torch._lazy.values import Layout
from outboard.torch._ops.lowering import unsupported
from outboard.torch._tensors.tensor import RemoteTensor, mode_of, view_of

_Placed = tuple[Layout, int]  # a view's layout and offset


class View:
    def __init__(self, op: OpOverload) -> None:
        self._op = op
        self._known = Memo()  # Each entry is a placed view, or a list of them.

    def __call__(self, base: RemoteTensor, /, *args: Any, **kwargs: Any) -> Any:
        if base.is_inference() != torch.is_inference_mode_enabled():
            with mode_of(base):
                return View.__call__(self, base, *args, **kwargs)
        whole = base._storage.layout
        parts = [whole, base._layout, base._offset]
        for x in (*args, *kwargs.items()) if kwargs else args:
            parts.append(tuple(x) if type(x) is list else x)
        if (found := self._known.get(key := tuple(parts))) is None:
            result = metas.run(self._op, (base, *args), kwargs, with_offsets=True)
            is_one = isinstance(result, torch.Tensor)
            found = _placed(result, whole) if is_one else [_placed(x, whole) for x in result]
            self._known.remember(key, found, len(found))
        if isinstance(found, list):
            return [view_of(base._storage, *placed) for placed in found]
        return view_of(base._storage, *found)


class ViewInPlace(View):
    """An operator such as `transpose_`."""

    def __call__(self, base: RemoteTensor, /, *args: Any, **kwargs: Any) -> Any:
        base.data = super().__call__(base, *args, **kwargs)
        return base


def _placed(view: torch.Tensor, whole: Layout) -> _Placed:
    layout, offset = Layout.of(view), view.storage_offset()
    if layout.dtype != whole.dtype and not _are_alike(layout.dtype, whole.dtype):
        raise unsupported("view", f"of {whole.dtype} as {layout.dtype}")
    if layout.size and offset + layout.span > whole.size:
        raise RuntimeError(
            f"at {lines.current()}: a view of the shape {list(layout.shape)} with the strides "
            f"{list(layout.strides)} at the offset {offset} exceeds {whole.size} stored elements"
        )
    return layout, offset


def _are_alike(a: torch.dtype, b: torch.dtype) -> bool:
    """Whether the server's BitCast takes one to the other. It has no way to a float's bits."""
    return a.itemsize == b.itemsize and not any(t.is_floating_point or t.is_complex for t in (a, b))


def refuse_overlap(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Refuse a write that PyTorch can tell would change elements before it has read them."""
    target = kwargs.get("out", args[0]) if kwargs else args[0]
    for x in args:
        is_other = x is not target and type(x) is type(target) is RemoteTensor
        if is_other and x._storage is target._storage and _overlap(x, target):
            raise RuntimeError(
                f"{op.overloadpacket.__name__} at {lines.current()}: some elements of an input and "
                "of the tensor that is written to share a place in memory; clone() the input first"
            )
    return NotImplemented


def _overlap(a: RemoteTensor, b: RemoteTensor) -> bool:
    if not (a._layout.is_dense and b._layout.is_dense):
        return False
    (start, end), (other_start, other_end) = ((x._offset, x._offset + x.numel()) for x in (a, b))
    if (start, end) == (other_start, other_end):
        return start < end and a.stride() != b.stride()
    return max(start, other_start) < min(end, other_end)
