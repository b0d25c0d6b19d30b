"""Operators that only change metadata. They record nothing."""

import contextlib
from collections.abc import Hashable
from typing import Any

import torch
from torch._ops import OpOverload

from outboard.torch._dispatch import metas
from outboard.torch._lazy.values import Layout
from outboard.torch._tensors.tensor import RemoteTensor, view_of

_MAX_CACHED = 4096
_SAME_MODE = contextlib.nullcontext()

_Placed = tuple[Layout, int]  # a view's layout and offset


class View:
    def __init__(self, op: OpOverload) -> None:
        self._op = op
        self._known: dict[Hashable, _Placed | list[_Placed]] = {}

    def __call__(self, base: RemoteTensor, /, *args: Any, **kwargs: Any) -> Any:
        settings = [tuple(x) if type(x) is list else x for x in (*args, *kwargs.items())]
        key = base._layout, base._offset, *settings
        if (found := self._known.get(key)) is None:
            if len(self._known) >= _MAX_CACHED:
                self._known.clear()
            result = metas.run(self._op, (base, *args), kwargs, with_offsets=True)
            is_one = isinstance(result, torch.Tensor)
            found = self._known[key] = _placed(result) if is_one else list(map(_placed, result))
        with _mode_of(base):
            if isinstance(found, list):
                return [view_of(base._storage, *placed) for placed in found]
            return view_of(base._storage, *found)


class ViewInPlace(View):
    """An operator such as `transpose_`."""

    def __call__(self, base: RemoteTensor, /, *args: Any, **kwargs: Any) -> Any:
        base.data = super().__call__(base, *args, **kwargs)
        return base


def _mode_of(base: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """Return the mode in which to make a view, which is an inference tensor only if its base is."""
    is_inference = base.is_inference()
    is_same = is_inference == torch.is_inference_mode_enabled()
    return _SAME_MODE if is_same else torch.inference_mode(is_inference)


def _placed(view: torch.Tensor) -> _Placed:
    return Layout.of(view), view.storage_offset()
