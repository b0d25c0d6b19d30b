"""PyTorch's dtypes and CPU tensors, as NumPy's."""

import ml_dtypes
import numpy as np
import torch

from outboard.torch._lazy import lines
from outboard_protocol.errors import UnsupportedError

_NAMES = (
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float16",
    "float32", "float64",
)  # fmt: skip
_TO_NUMPY = {getattr(torch, name): np.dtype(name) for name in _NAMES}
_TO_NUMPY[torch.bfloat16] = np.dtype(ml_dtypes.bfloat16)


def to_numpy(dtype: torch.dtype) -> np.dtype:
    if dtype not in _TO_NUMPY:
        raise UnsupportedError(f"at {lines.current()}: the device 'outboard' has no {dtype}")
    return _TO_NUMPY[dtype]


def from_numpy(dtype: np.dtype) -> torch.dtype:
    return as_cpu_tensor(np.empty(0, dtype)).dtype


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """Return an array that shares a contiguous CPU tensor's memory."""
    dtype = to_numpy(tensor.dtype)
    return (
        (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy().view(dtype)
    )


def as_cpu_tensor(array: np.ndarray) -> torch.Tensor:
    """Return a tensor that shares the array's memory."""
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
