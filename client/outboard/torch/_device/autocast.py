"""`torch.autocast("outboard")`, which gives each operator the dtype that it has on CUDA.

Weights are cast anew at each use, since the server makes equal casts only once.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._C import DispatchKeySet
from torch._ops import OpOverload

from outboard.torch._ops.lowering import aten
from outboard.torch._tensors.tensor import NAME

# The lists are those of ATen/autocast_mode.h. Beside them stand the operators that CUDA casts only
# after it has taken them apart: the recurrent layers, cross entropy and CTC.
_IN_16_BITS = """
    _convolution addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc
    conv_transpose1d conv_transpose2d conv_transpose3d convolution einsum gru gru_cell
    linalg_multi_dot linalg_vecdot linear lstm lstm_cell matmul mm mv prelu rnn_relu rnn_relu_cell
    rnn_tanh rnn_tanh_cell scaled_dot_product_attention
"""
_IN_32_BITS = """
    _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d acos asin binary_cross_entropy
    binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss cosine_similarity
    cross_entropy_loss ctc_loss cumprod cumsum dist erfinv exp expm1 frobenius_norm group_norm
    hinge_embedding_loss huber_loss kl_div l1_loss layer_norm linalg_matrix_norm linalg_vector_norm
    log log10 log1p log2 log_softmax logsumexp margin_ranking_loss mse_loss multi_margin_loss
    multilabel_margin_loss native_layer_norm nll_loss nll_loss2d norm nuclear_norm pdist
    poisson_nll_loss pow prod reciprocal renorm rms_norm rsqrt sinh smooth_l1_loss soft_margin_loss
    softmax softplus sum tan triplet_margin_loss upsample_bicubic2d upsample_bilinear2d
    upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
"""
_IN_THE_WIDEST = """
    addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot
"""

_Policy = Callable[[Any], torch.dtype]  # It chooses the dtype from a call's arguments.

_KEY = "AutocastPrivateUse1"
_AUTOCAST = DispatchKeySet(torch._C._dispatch_key_parse(_KEY))
# Kernels last only as long as these objects.
_fallback, _kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")


def install() -> None:
    _fallback.fallback(torch.library.fallthrough_kernel, _KEY)
    policies: dict[str, _Policy] = {
        _IN_16_BITS: lambda _: torch.get_autocast_dtype(NAME),
        _IN_32_BITS: lambda _: torch.float32,
        _IN_THE_WIDEST: _widest,
    }
    for names, policy in policies.items():
        for packet in (getattr(aten, name) for name in names.split()):
            for op in (getattr(packet, overload) for overload in packet.overloads()):
                if torch._C._dispatch_has_kernel(op.name()) and not op._schema.is_mutable:
                    _kernels.impl(op, functools.partial(_call, op, policy), _KEY)


def _call(op: OpOverload, policy: _Policy, /, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        # A call that names its result's dtype is left as it is.
        return op(*(args if kwargs.get("dtype") else _cast(args, policy(args))), **kwargs)


def _widest(args: Any) -> torch.dtype:
    dtypes = [x.dtype for x in args if _is_eligible(x)]
    return functools.reduce(torch.promote_types, dtypes, torch.get_autocast_dtype(NAME))


def _cast(x: Any, dtype: torch.dtype) -> Any:
    if isinstance(x, list | tuple):
        return [_cast(item, dtype) for item in x]
    return x.to(dtype) if _is_eligible(x) else x


def _is_eligible(x: Any) -> bool:
    is_ours = isinstance(x, torch.Tensor) and x.device.type == NAME
    return is_ours and x.is_floating_point() and x.dtype != torch.float64
