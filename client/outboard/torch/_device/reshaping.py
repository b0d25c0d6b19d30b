"""Methods such as `transpose_`, for a tensor that is a view or has views.

Autograd finds the gradient of a subclass's view by repeating the operators that made it. Those
would give another view once either tensor had changed its shape. So the shapes of both stay as they
are, and the program's object becomes a new view.
"""

from typing import Any

import torch

from outboard.torch._tensors.tensor import RemoteTensor, attributes_of

_NAMES = ("as_strided", "squeeze", "swapaxes", "swapdims", "t", "transpose", "unsqueeze")


def _in_place(name: str) -> Any:
    view, usual = getattr(torch.Tensor, name), getattr(torch.Tensor, f"{name}_")

    def reshape(self: RemoteTensor, *args: Any, **kwargs: Any) -> RemoteTensor:
        is_shared = self._is_view() or self._use_count() > 1
        if not is_shared or self.is_inference() or (self.is_leaf and self.requires_grad):
            return usual(self, *args, **kwargs)
        with torch.inference_mode(False):  # This enables gradients too.
            new = view(self, *args, **kwargs)
        torch.Tensor.squeeze_(self, ())  # This changes no shape, but autograd checks and counts it.
        if self.retains_grad:
            new.retain_grad()
        vars(new).update(attributes_of(self))
        self.__dict__, new.__dict__ = vars(new), vars(self)
        torch._C._swap_tensor_impl(self, new)
        return self

    return reshape


def install() -> None:
    for name in _NAMES:
        setattr(RemoteTensor, f"{name}_", _in_place(name))
