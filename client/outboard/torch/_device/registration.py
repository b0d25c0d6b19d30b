"""Registers the device "outboard" with PyTorch."""

import functools
from typing import Any

import torch
from torch._ops import OpOverload
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from outboard.torch._device import backward, contents, module, moving, saving  # noqa: F401
from outboard.torch._dispatch.table import dispatch
from outboard.torch._lazy import pacing
from outboard.torch._ops.lowering import LOWERINGS, PERFORMED, aten
from outboard.torch._tensors.tensor import NAME, RemoteTensor

_kernels = torch.library.Library("aten", "IMPL")  # They last only as long as this object.


def register() -> None:
    _setup_privateuseone_for_python_backend(NAME, module, device_guard=backward.Guard())
    torch.autograd._engine_run_backward = backward.run_backward
    register_optimizer_step_post_hook(pacing.after_step)
    moving.install()
    saving.install()
    RemoteTensor.__torch_dispatch__ = staticmethod(dispatch)
    # A call reaches `__torch_dispatch__` only through a tensor, and `torch.tensor` bypasses it.
    for op in [*filter(_is_factory, PERFORMED | LOWERINGS), aten._copy_from.default]:
        _kernels.impl(op, functools.partial(_kernel, op), "PrivateUse1")


def _is_factory(op: OpOverload) -> bool:
    types = {parameter.name: str(parameter.type) for parameter in op._schema.arguments}
    return op.namespace == "aten" and "device" in types and "Tensor" not in types.values()


def _kernel(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    return dispatch(op, (), args, kwargs)
