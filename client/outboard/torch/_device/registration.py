"""Registers the device "outboard" with PyTorch."""

import functools
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from outboard.torch._device import (
    accelerator,
    autocast,
    backward,
    first_use,
    guard,
    libraries,
    module,
    moving,
    optimizers,
    reshaping,
    saving,
    storages,
)
from outboard.torch._dispatch.table import dispatch
from outboard.torch._ops.lowering import LOWERINGS, PERFORMED, aten, unsupported
from outboard.torch._tensors.tensor import NAME, RemoteTensor

_kernels = torch.library.Library("aten", "IMPL")  # They last only as long as these objects.
_fallbacks = torch.library.Library("_", "IMPL")

# PyTorch has a dispatch key for each of these kinds of tensor on the device, and we have none.
_OTHER_KINDS = {
    "Sparse": "sparse", "SparseCsr": "sparse", "Quantized": "quantized", "NestedTensor": "nested",
}  # fmt: skip

_BYPASSING = (aten._copy_from.default, aten._local_scalar_dense.default)


def register() -> None:
    _setup_privateuseone_for_python_backend(NAME, module, device_guard=guard.Guard())
    torch.autograd._engine_run_backward = backward.run_backward
    # In evaluation, `nn.Transformer` and `nn.MultiheadAttention` would take the device of this name
    # to have nested tensors and fused kernels. Their plain path gives the server better graphs.
    torch.utils.backend_registration._privateuse1_backend_name = "privateuseone"
    accelerator.install()
    autocast.install()
    libraries.install()
    moving.install()
    optimizers.install()
    reshaping.install()
    saving.install()
    storages.install()
    RemoteTensor.__torch_dispatch__ = staticmethod(dispatch)
    # A call reaches `__torch_dispatch__` only through a tensor, and `torch.tensor` bypasses it.
    for op in [*filter(_is_factory, PERFORMED | LOWERINGS), *_BYPASSING]:
        _kernels.impl(op, functools.partial(_kernel, op), "PrivateUse1")
    _fallbacks.fallback(_kernel, "PrivateUse1")  # This loses to any kernel that PyTorch composes.
    for key, kind in _OTHER_KINDS.items():
        _fallbacks.fallback(functools.partial(_refuse, kind), f"{key}PrivateUse1")


def _is_factory(op: OpOverload) -> bool:
    types = {parameter.name: str(parameter.type) for parameter in op._schema.arguments}
    return op.namespace == "aten" and "device" in types and "Tensor" not in types.values()


def _kernel(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    first_use.note()  # The first tensor comes from one of these kernels.
    return dispatch(op, (), args, kwargs)


def _refuse(kind: str, op: OpOverload, /, *args: Any, **kwargs: Any) -> None:
    raise unsupported(op.overloadpacket.__name__, f"with a {kind} tensor")
