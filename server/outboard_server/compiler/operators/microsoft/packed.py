"""Operators on weights of 2, 4 or 8 bits, which stay packed in memory."""

import math
from typing import Literal

from outboard_kernels.dtypes import FLOATS, INTEGERS, UINT8
from outboard_kernels.packing import Packing
from outboard_kernels.program import Shape
from outboard_protocol.errors import InvalidArgumentError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import packed
from outboard_server.compiler.operators.arguments import require_shape
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value


def _as_matrix(x: Value, shape: Shape, what: str) -> Value:
    """Reshape an input, which older files store flat."""
    if x.size != shape[0] * shape[1]:
        raise ShapeError(f"{what} must have {shape[0]} x {shape[1]} elements, not {x}")
    return x.reshape(*shape)


@operator("microsoft", "MatMulNBits")
def mat_mul_n_bits(
    a: Value,
    b: Value,
    scales: Value,
    zero_points: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: int = 0,  # This allows rounding `a`, which we never do.
    weight_prepacked: Literal[0] = 0,
) -> Value:
    """`a @ w.T + bias`, where `b` packs the N rows of `w` in blocks that each have a scale."""
    codes = packed.Codes(bits, zero_point=2 ** (bits - 1))
    if min(K, N) < 0 or block_size < 1 or block_size * bits % 8:
        raise InvalidArgumentError(f"cannot pack {N} rows of {K} in blocks of {block_size}")
    p.require_dtype(a, FLOATS, "floats")
    p.require_dtype(b, {UINT8}, "weights packed in uint8")
    p.require_dtype(scales, FLOATS, "floats for the scales")
    if b.size == 0:  # Such weights stand for a projection that is left out.
        weights = p.full((N, K), 0, a.dtype)
    else:
        blocks = -(-K // block_size)
        matrix = [
            _as_matrix(b, codes.packed_shape((N, blocks * block_size)), "the weights"),
            _as_matrix(scales, (N, blocks), "the scales"),
        ]
        if zero_points is not None:
            p.require_dtype(zero_points, FLOATS | {UINT8}, "floats or uint8 for the zero points")
            shape = (N, blocks) if zero_points.dtype in FLOATS else codes.packed_shape((N, blocks))
            matrix.append(_as_matrix(zero_points, shape, "the zero points"))
        if g_idx is not None:
            if g_idx.shape not in ((K,), (blocks * block_size,)):
                raise ShapeError(f"g_idx must give the block of each of {K} columns, not {g_idx}")
            if zero_points is None:
                matrix.append(p.full((N, blocks), codes.zero_point, scales.dtype))
            matrix.append(p.checked_indices(p.slice_along(g_idx, 0, 0, K), blocks, False, "block"))
        weights = p.dequantize(matrix, Packing((N, K), (1, block_size), *codes), a.dtype)
    y = a @ weights.transpose(1, 0)
    if bias is None:
        return y
    require_shape(bias, (N,), "the bias")
    return y + bias


@operator("microsoft", "MatMulBnb4")
def mat_mul_bnb4(
    a: Value,
    b: Value,
    absmax: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: Literal[0, 1],
    transB: bool = True,
    training_mode: bool = False,
) -> Value:
    """`a @ w.T`, where `b` packs the N rows of `w` as bitsandbytes does, in FP4 (0) or NF4 (1)."""
    if min(K, N, block_size) < 1:
        raise InvalidArgumentError(f"cannot pack {N} rows of {K} in blocks of {block_size}")
    p.require_dtype(a, FLOATS, "floats")
    p.require_dtype(b, {UINT8}, "weights packed in uint8")
    p.require_dtype(absmax, FLOATS, "floats for the scales")
    scales = _as_matrix(absmax, (1, -(-N * K // block_size)), "the scales")
    if K % 2:  # Rows share bytes, so only all of them together make a packed row.
        shape, block = (1, N * K), min(block_size, N * K)
    else:  # Blocks run on from row to row, so they are cut into parts that do not.
        shape, block = (N, K), math.gcd(K, block_size)
        if block < block_size:
            scales = p.gather(scales, p.iota(N * K // block) // (block_size // block), 1)
    packing = Packing(shape, (1, block), 4, False, 0, codebook=("fp4", "nf4")[quant_type])
    codes = _as_matrix(b, packed.Codes(4).packed_shape(shape), "the weights")
    weights = p.dequantize([codes, scales.reshape(shape[0], -1)], packing, a.dtype).reshape(N, K)
    return a @ (weights.transpose(1, 0) if transB else weights)


@operator("microsoft", "GatherBlockQuantized")
def gather_block_quantized(
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: Literal[2, 4, 8] = 4,
    packed_length: int | None = None,
    packed_signed: bool = False,
) -> Value:
    """Gather from a table that is quantised in blocks. An index out of range gives zeros.

    `packed_length` says that the table was of int4 or uint4, with that length on its last axis.
    """
    p.require_dtype(indices, INTEGERS, "integer indices")
    if block_size < 1 or not data.ndim:
        raise InvalidArgumentError(f"cannot cut {data} into blocks of {block_size}")
    if packed_length is None:
        codes, length = packed.Codes(bits, zero_point=2 ** (bits - 1)), data.shape[-1] * 8 // bits
    else:
        codes, length = packed.Codes(4, packed_signed), packed_length
    table = packed.dequantize(
        data, scales, zero_points, codes, length, quantize_axis, block_size, scales.dtype
    )
    axis = p.axis_of(table, gather_axis)
    extent = table.shape[axis]
    is_inside = (indices >= -extent) & (indices < extent)
    picked = p.gather(table, p.checked_indices(p.where(is_inside, indices, 0), extent), axis)
    return p.where(is_inside.reshape(*indices.shape, *[1] * (table.ndim - axis - 1)), picked, 0)
