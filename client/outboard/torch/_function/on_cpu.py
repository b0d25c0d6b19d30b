"""Tensors that a step sees on the CPU, but that differ between calls, as its arguments do.

Each stands for a tensor of the device, so what the step does with it is recorded too.
"""

from typing import Any

import torch

from outboard.torch._function.capture import cannot_follow
from outboard.torch._lazy import record
from outboard.torch._tensors import access
from outboard.torch._tensors.tensor import RemoteTensor


class OnCpu(torch.Tensor):
    twin: RemoteTensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, twin: RemoteTensor) -> "OnCpu":
        dtype, shape, strides = twin._layout
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, shape, strides, twin._offset, dtype=dtype, device="cpu"
        )
        tensor.twin = twin
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise cannot_follow("keep a tensor for later, as it has this one; return it instead")

    def contents(self) -> torch.Tensor:
        with record.lock:
            return access.to_cpu(self.twin)

    def tolist(self) -> Any:
        return self.contents().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.contents().numpy()

    def __repr__(self, **_: Any) -> str:
        return repr(self.twin)

    def __format__(self, spec: str) -> str:
        return format(self.twin, spec)


def on_device(tensor: object) -> RemoteTensor | None:
    """Return the device's tensor that this is, or that it stands for."""
    if isinstance(tensor, OnCpu):
        return tensor.twin
    return tensor if isinstance(tensor, RemoteTensor) else None
