"""The class of the device's tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from outboard.torch._lazy import dtypes
from outboard.torch._lazy.values import Layout, Storage

NAME = "outboard"
# PyTorch keeps this device type for others to name. It has to be named before it is used.
torch.utils.rename_privateuse1_backend(NAME)
DEVICE = torch.device(NAME, 0)

_Function = TypeVar("_Function", bound=Callable[..., Any])
_SAME_MODE = contextlib.nullcontext()
_OURS = ("_storage", "_layout", "_offset")
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


class RemoteTensor(torch.Tensor):
    """A tensor whose elements are on the server.

    `_device` gives it its `__torch_dispatch__`, and the methods that need its contents.
    """

    _storage: Storage
    _layout: Layout
    _offset: int

    # Without this, PyTorch would call back into Python twice for each operator.
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, data: torch.Tensor, requires_grad: bool = True) -> Any:
        """Libraries make a parameter like another by calling its class, which is this one."""
        return torch.nn.Parameter(data, requires_grad)

    @property
    def data(self) -> torch.Tensor:
        return _data.__get__(self)

    @data.setter
    def data(self, other: torch.Tensor) -> None:
        set_data(self, other)


def method(function: _Function) -> _Function:
    """Make a function a method of the device's tensors."""
    setattr(RemoteTensor, function.__name__, function)
    return function


def attributes_of(tensor: torch.Tensor) -> dict[str, Any]:
    """Return the attributes that the program has given a tensor."""
    return {name: x for name, x in vars(tensor).items() if name not in (*_OURS, "_is_param")}


def set_data(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Make a tensor a view of another, which may be on another device."""
    is_remote = isinstance(other, RemoteTensor)
    if isinstance(other, torch.Tensor) and isinstance(tensor, RemoteTensor) != is_remote:
        _change_device(tensor, other)
        return
    if is_remote and other.is_inference() != tensor.is_inference():
        with mode_of(tensor):  # Only for its own devices does PyTorch let the two kinds mix.
            other = view_of(other._storage, other._layout, other._offset)
    _data.__set__(tensor, other)  # This copies only the metadata.
    if is_remote:
        tensor._storage, tensor._layout = other._storage, other._layout
        tensor._offset = other._offset


def _change_device(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Give a tensor's object other insides. It keeps its attributes, its hooks and its gradient."""
    if tensor.grad_fn or type(tensor) not in (torch.Tensor, torch.nn.Parameter, RemoteTensor):
        kind = "the result of an operator" if tensor.grad_fn else f"a {type(tensor).__name__}"
        raise RuntimeError(f"{kind} cannot move in place from {tensor.device} to {other.device}")
    with torch.inference_mode(other.is_inference()):
        if isinstance(tensor, torch.nn.Parameter):
            new = torch.nn.Parameter(other.detach(), tensor.requires_grad)
        else:
            new = other.detach().requires_grad_(tensor.requires_grad)
    if (grad := tensor.grad) is not None and grad.shape == new.shape and not grad.is_meta:
        set_data(grad, grad.detach().to(new.device, new.dtype))
        new.grad = grad
    vars(new).update(attributes_of(tensor))
    # Views and autograd's graph may still refer to the old insides, so those get the other object.
    tensor.__class__, new.__class__ = type(new), type(tensor)
    tensor.__dict__, new.__dict__ = vars(new), vars(tensor)
    torch._C._swap_tensor_impl(tensor, new)
    for name in _HOOKS:
        if (hooks := getattr(tensor, name)) is not None:
            setattr(tensor, name, hooks)


_data = torch._C.TensorBase.data
_wrap = torch.Tensor._make_wrapper_subclass


def view_of(storage: Storage, layout: Layout, offset: int = 0) -> RemoteTensor:
    dtype, shape, strides = layout
    tensor = _wrap(RemoteTensor, shape, strides, offset, None, dtype, torch.strided, DEVICE)
    tensor._storage, tensor._layout, tensor._offset = storage, layout, offset
    return tensor


def mode_of(tensor: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """Return the mode in which a new tensor is an inference tensor only if this one is."""
    is_inference = tensor.is_inference()
    is_same = is_inference == torch.is_inference_mode_enabled()
    return _SAME_MODE if is_same else torch.inference_mode(is_inference)


def tracked(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the parts of an operator that has come whole, so that they share and count versions."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        return function(*args, **kwargs)


def empty(layout: Layout) -> RemoteTensor:
    dtypes.to_numpy(layout.dtype)  # This refuses a dtype that the server lacks.
    whole = layout if layout.is_dense else Layout.contiguous(layout.dtype, (layout.span,))
    return view_of(Storage(whole), layout)
