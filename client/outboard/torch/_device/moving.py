"""Lets parameters move to the device and back in place, as they do between the CPU and CUDA.

PyTorch does that by assigning to `.data`, but only among its built-in devices. Otherwise
`Module.to` makes new parameters, which unties weights and leaves an optimizer with the old ones.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter, is_lazy

from outboard.torch._tensors.tensor import RemoteTensor, set_data

_apply = Module._apply


def install() -> None:
    Parameter.data = property(torch._C.TensorBase.data.__get__, set_data)
    Module._apply = _apply_in_place
    for kind in (UninitializedParameter, UninitializedBuffer):
        kind.__new__ = staticmethod(_taking_the_device(kind.__new__))  # type: ignore[method-assign]


def _apply_in_place(
    module: Module, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True
) -> Module:
    def convert(tensor: torch.Tensor) -> torch.Tensor:
        if is_lazy(tensor):
            with torch._C.DisableTorchFunctionSubclass():  # A buffer's results would get its class.
                example = fn(tensor.data)
            if isinstance(example, RemoteTensor):
                return _materialising_like(example, tensor)
        converted = fn(tensor)
        is_plain = isinstance(tensor, Parameter) and type(tensor) in (Parameter, RemoteTensor)
        if is_plain and isinstance(tensor, RemoteTensor) != isinstance(converted, RemoteTensor):
            tensor.data = converted
        return converted

    for child in module.children() if recurse else ():
        child._apply(fn)
    return _apply(module, convert, recurse=False)


def _taking_the_device(usual: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Let the constructor of a lazy module's tensor take the device."""

    def new(*args: Any, **kwargs: Any) -> torch.Tensor:
        given = inspect.signature(usual).bind(*args, **kwargs).arguments
        example = torch.empty(0, device=given.get("device"), dtype=given.get("dtype"))
        if not isinstance(example, RemoteTensor):
            return usual(*args, **kwargs)
        return _materialising_like(example, usual(**given | {"device": "cpu"}))

    return new


def _materialising_like(example: RemoteTensor, lazy: torch.Tensor) -> torch.Tensor:
    """Have a lazy module's tensor, which has a class of its own, move once it gets its shape."""

    def materialize(shape: Any, device: Any = None, dtype: Any = None) -> None:
        del lazy.materialize
        lazy.materialize((0,))
        set_data(lazy, example.new_empty(shape, device=device, dtype=dtype))

    lazy.materialize = materialize
    return lazy
