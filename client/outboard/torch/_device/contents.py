"""The methods of tensors that PyTorch would answer from their memory, which ours lack."""

from typing import Any

import torch
from torch import _tensor_str as printing

from outboard.torch._lazy import record
from outboard.torch._ops.lowering import aten, performs, unsupported
from outboard.torch._tensors import access
from outboard.torch._tensors.tensor import DEVICE, RemoteTensor, method


@method
def tolist(self: RemoteTensor) -> Any:
    with record.lock:
        return access.to_cpu(self).tolist()


@method
def numpy(self: RemoteTensor, *, force: bool = False) -> Any:
    if not force:
        raise TypeError(
            f"can't convert {DEVICE} device type tensor to numpy. Use Tensor.cpu() to copy the "
            "tensor to host memory first."
        )
    return self.detach().cpu().numpy()


@method
def __dlpack__(self: RemoteTensor, **_: Any) -> Any:
    raise BufferError(f"a tensor on {DEVICE} has no memory here to export; copy it with .cpu()")


@method
def __dlpack_device__(self: RemoteTensor) -> Any:
    return self.__dlpack__()


def _to_dlpack(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's own would export a null pointer."""
    is_remote = isinstance(tensor, RemoteTensor)
    return tensor.__dlpack__() if is_remote else torch._C._to_dlpack(tensor, *args, **kwargs)


def install() -> None:
    torch.to_dlpack = torch.utils.dlpack.to_dlpack = _to_dlpack


@method
def as_subclass(self: RemoteTensor, cls: type) -> RemoteTensor:
    """The device's tensors have one class, which stands for `torch.Tensor` too."""
    if cls not in (torch.Tensor, RemoteTensor):
        raise unsupported("as_subclass", f"with {cls.__name__}")
    return aten.alias(self)


@performs(aten.is_pinned.default)
def is_pinned(tensor: RemoteTensor, device: Any = None) -> bool:
    return False


@method
def __format__(self: RemoteTensor, spec: str) -> str:
    return format(self.detach().item(), spec) if self.ndim == 0 else object.__format__(self, spec)


@method
def __repr__(self: RemoteTensor, *, tensor_contents: str | None = None) -> str:
    opening, notes = "tensor(", [f"device='{DEVICE}'"]
    if not self.numel() and self.ndim != 1:
        notes.append(f"size={tuple(self.shape)}")
    evident = (torch.int64, torch.bool) if self.numel() else ()
    if self.dtype not in (torch.get_default_dtype(), *evident):
        notes.append(f"dtype={self.dtype}")
    if self.grad_fn:
        notes.append(f"grad_fn=<{self.grad_fn.name().rpartition('::')[2]}>")
    elif self.requires_grad:
        notes.append("requires_grad=True")
    elements = tensor_contents or _elements(self, len(opening))
    text: str = printing._add_suffixes(opening + elements, notes, len(opening), force_newline=False)
    return f"Parameter containing:\n{text}" if isinstance(self, torch.nn.Parameter) else text


def _elements(tensor: RemoteTensor, indent: int) -> str:
    """Return the elements as PyTorch prints them. Of a large tensor, only the edges are fetched."""
    options, shape = printing.PRINT_OPTS, list(tensor.shape)
    with record.lock, torch.device("cpu"):
        if tensor.numel() <= options.threshold:
            return str(printing._tensor_str(access.to_cpu(tensor), indent))
        value, edge = access.read(tensor), options.edgeitems
        for axis, extent in enumerate(tensor.shape):
            if extent > 2 * edge:  # The element between the edges is printed as "...".
                positions, shape[axis] = [*range(edge + 1), *range(-edge, 0)], 2 * edge + 1
                value = record.node("onnx.Gather", value, positions, axis=axis)
        edges = access.to_cpu(access.as_tensor(value, tensor.dtype, tuple(shape)))
        formatter = printing._Formatter(printing.get_summarized_data(edges))
        return str(printing._tensor_str_with_formatter(edges, indent, True, formatter))
