"""The table of NumPy kernels. Each takes its operands' arrays, then the primitive's parameters."""

import functools
from collections.abc import Callable

import numpy as np

from outboard_kernels.backend import GuardFailed
from outboard_kernels.cpu import convolution, elementwise, movement, reductions
from outboard_kernels.dtypes import FLOAT32, HALVES
from outboard_kernels.program import Instruction

Kernel = Callable[..., np.ndarray]

# These only pick or move elements, or see to the precision themselves.
_EXACT: dict[str, Kernel] = {
    "constant": movement.constant,
    "iota": lambda *, length, dtype: np.arange(length, dtype=dtype),
    "random_bits": movement.random_bits,
    "cast": elementwise.cast,
    "where": elementwise.where,
    "reshape": lambda x, *, shape: x.reshape(shape),
    "transpose": lambda x, *, axes: x.transpose(axes),
    "broadcast": lambda x, *, shape: np.broadcast_to(x, shape),
    "slice": movement.strided_slice,
    "pad": movement.pad,
    "concatenate": lambda *parts, axis: np.concatenate(parts, axis),
    "windows": movement.windows,
    "gather": lambda x, indices, *, axis: np.take(x, indices, axis),
    "scatter": movement.scatter,
    "argsort": reductions.argsort,
}

_ARITHMETIC: dict[str, Kernel] = {
    **elementwise.KERNELS,
    "reduce": reductions.reduce,
    "cumsum": reductions.cumsum,
    "overlap_add": movement.overlap_add,
    "matmul": np.matmul,
    "conv": convolution.forward,
    "conv_input_gradient": convolution.input_gradient,
    "conv_weight_gradient": convolution.weight_gradient,
}


def kernel_for(instruction: Instruction) -> Kernel:
    """A function from the operands' arrays to the instruction's result."""
    primitive, params = instruction.primitive, dict(instruction.params)
    if primitive == "guard":
        return functools.partial(_guard, instruction)
    if primitive in _EXACT:
        return functools.partial(_EXACT[primitive], **params)
    kernel = (
        functools.partial(_ARITHMETIC[primitive], **params) if params else _ARITHMETIC[primitive]
    )
    if instruction.spec.dtype in HALVES:
        return functools.partial(_in_float32, kernel, instruction.spec.dtype)
    return kernel


def takes_out(instruction: Instruction) -> bool:
    """Whether the kernel, like a ufunc, can write to an array given as `out`."""
    return instruction.primitive in elementwise.KERNELS and instruction.spec.dtype not in HALVES


def _in_float32(kernel: Kernel, dtype: np.dtype, *operands: np.ndarray) -> np.ndarray:
    return kernel(*[operand.astype(FLOAT32) for operand in operands]).astype(dtype)


def _guard(instruction: Instruction, x: np.ndarray, valid: np.ndarray) -> np.ndarray:
    if not valid.all():
        raise GuardFailed(instruction, np.asarray(x).flat[np.argmin(valid)].item())
    return x
