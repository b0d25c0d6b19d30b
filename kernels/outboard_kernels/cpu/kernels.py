"""The table of NumPy kernels. Each takes its operands' arrays, then the primitive's parameters."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from outboard_kernels.backend import GuardFailed
from outboard_kernels.cpu import (
    attention,
    convolution,
    elementwise,
    movement,
    packed,
    pieces,
    products,
    reductions,
    sorting,
)
from outboard_kernels.dtypes import FLOAT32, HALVES
from outboard_kernels.program import Instruction

Kernel = Callable[..., Any]  # It returns an array, or a list of them for several results.

# These kernels only pick or move elements, or handle 16-bit floats themselves.
_EXACT: dict[str, Kernel] = {
    "constant": movement.constant,
    "result": lambda results, *, index: results[index],
    "iota": movement.iota,
    "random_bits": movement.random_bits,
    "cast": elementwise.cast,
    "where": elementwise.where,
    "reshape": pieces.reshaped,
    "broadcast": lambda x, *, shape: np.broadcast_to(x, shape),
    "pad": movement.pad,
    "concatenate": movement.concatenate,
    "windows": movement.windows,
    "gather": movement.gather,
    "scatter": movement.scatter,
    "scatter_in_place": lambda *operands, **params: movement.scatter_into(*operands[:3], **params),
    "clone": pieces.copied,
    "argsort": sorting.argsort,
    "reduce": reductions.reduce,
    "cumsum": reductions.cumsum,
    "dequantize": packed.dequantize,
    "packed_matmul": packed.matmul,
    "attention": attention.forward,
    "attention_gradient": attention.gradient,
}

# These kernels are given 16-bit floats as float32, and their results are rounded back.
_ARITHMETIC: dict[str, Kernel] = {
    **elementwise.KERNELS,
    "overlap_add": movement.overlap_add,
    "matmul": products.matmul,
    "conv": convolution.forward,
    "conv_input_gradient": convolution.input_gradient,
    "conv_weight_gradient": convolution.weight_gradient,
}


def kernel_for(instruction: Instruction) -> Kernel:
    """Return a function from the operands' arrays to the instruction's result."""
    kernel, spec = _untiled_kernel_for(instruction), instruction.spec
    if instruction.primitive in elementwise.PRIMITIVES and spec.size > pieces.PIECE:
        return functools.partial(elementwise.in_tiles, kernel, spec, takes_out(instruction))
    return kernel


def _untiled_kernel_for(instruction: Instruction) -> Kernel:
    primitive, params = instruction.primitive, dict(instruction.params)
    if primitive == "guard":
        return functools.partial(_guard, instruction)
    # Making a view takes less time than calling a Python function does.
    if primitive == "transpose":
        return operator.methodcaller("transpose", params["axes"])
    if primitive == "reshape" and instruction.spec.size <= pieces.PIECE:
        return operator.methodcaller("reshape", params["shape"])
    if primitive == "slice":
        return operator.itemgetter(
            movement.slices(params["starts"], params["steps"], params["shape"])
        )
    if primitive in _EXACT:
        return functools.partial(_EXACT[primitive], **params)
    kernel = _ARITHMETIC[primitive]
    kernel = functools.partial(kernel, **params) if params else kernel
    if instruction.spec.dtype in HALVES:
        return functools.partial(_in_float32, kernel, instruction.spec.dtype)
    return kernel


def is_arithmetic(primitive: str) -> bool:
    """Return whether the kernel widens 16-bit operands, and so also takes them as float32."""
    return primitive in _ARITHMETIC


def takes_out(instruction: Instruction) -> bool:
    """Return whether the kernel, like a ufunc, can write to an array that is passed as `out`."""
    return instruction.primitive in elementwise.KERNELS and instruction.spec.dtype not in HALVES


def _in_float32(kernel: Kernel, dtype: np.dtype, *operands: np.ndarray) -> np.ndarray:
    wide = [x if x.dtype == FLOAT32 else pieces.converted(x, FLOAT32) for x in operands]
    return pieces.converted(kernel(*wide), dtype)


def _guard(instruction: Instruction, x: np.ndarray, valid: np.ndarray) -> np.ndarray:
    if valid.size > pieces.PIECE:
        for tile in pieces.tiles(valid.shape):
            _guard(instruction, x[tile], valid[tile])
    elif not valid.all():
        raise GuardFailed(instruction, np.asarray(x).flat[np.argmin(valid)].item())
    return x
