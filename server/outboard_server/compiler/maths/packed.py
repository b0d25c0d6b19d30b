"""Quantised tensors whose integers, called codes, share bytes along the last axis."""

import math
from typing import NamedTuple

import numpy as np

from outboard_kernels.dtypes import FLOAT32, FLOATS, INT8, UINT8
from outboard_kernels.packing import Packing
from outboard_kernels.program import Shape
from outboard_protocol.errors import DtypeError, InvalidArgumentError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.primitives import Value


class Codes(NamedTuple):
    """How integers are packed."""

    bits: int
    is_signed: bool = False
    zero_point: int = 0  # for a tensor that comes without any

    def packed_shape(self, shape: Shape) -> Shape:
        *leading, length = shape or (1,)
        return (*leading, -(-length * self.bits // 8))

    def require(self, packed: Value, shape: Shape, what: str) -> None:
        p.require_dtype(packed, {UINT8}, f"{what} packed in uint8")
        if packed.shape != self.packed_shape(shape):
            raise ShapeError(f"{what} must be {list(shape)} of {self.bits} bits each, not {packed}")

    def at(self, packed: Value, positions: Value) -> Value:
        """Return the codes at these positions of the last axis, each in a byte of its own."""
        offsets = positions * self.bits
        shifted = p.right_shift(p.gather(packed, offsets // 8, -1), (offsets % 8).astype(UINT8))
        sign = self.is_signed << (self.bits - 1)
        return ((shifted & (2**self.bits - 1)) ^ sign) - sign


def dequantize(
    x: Value,
    scales: Value,
    zero_points: Value | None,
    codes: Codes,
    length: int,
    axis: int,
    block_size: int,
    dtype: np.dtype,
) -> Value:
    """Return `(x - zero_points) * scales`, where the last axis of `x` holds `length` codes.

    There is a scale for each block along `axis`, or with no `block_size` for each index on it, or
    one for all. The zero points are packed as `x` is.
    """
    shape = (*x.shape[:-1], length)
    codes.require(x, shape, "the data")
    p.require_dtype(scales, FLOATS, "floats for the scales")
    if zero_points is not None:
        codes.require(zero_points, scales.shape, "the zero points")
    if dtype not in FLOATS:
        raise DtypeError(f"cannot dequantize to {dtype}")
    if block_size < 0:
        raise InvalidArgumentError(f"a block cannot have {block_size} elements")
    if not block_size:
        return _per_axis(x, scales, zero_points, codes, shape, axis, dtype)
    axis = p.axis_of(x, axis)
    if scales.shape != (*shape[:axis], -(-shape[axis] // block_size), *shape[axis + 1 :]):
        raise ShapeError(
            f"{scales} lacks an element for each block of {block_size} along axis {axis} of "
            f"{list(shape)}"
        )
    operands = [x, scales] if zero_points is None else [x, scales, zero_points]
    return _blocked(operands, codes, shape, axis, block_size, dtype)


def _per_axis(
    x: Value,
    scales: Value,
    zero_points: Value | None,
    codes: Codes,
    shape: Shape,
    axis: int,
    dtype: np.dtype,
) -> Value:
    """Treat each whole line along another axis as one block."""
    tables = [scales.reshape(scales.size)]
    if zero_points is not None:
        numbers = codes.at(zero_points.reshape(zero_points.size), p.iota(scales.size))
        tables.append(numbers.astype(INT8 if codes.is_signed else UINT8).astype(FLOAT32))
    axis = 0 if scales.size == 1 else p.axis_of(x, axis)
    if scales.size != 1 and scales.shape != (shape[axis],):
        raise ShapeError(
            f"{scales} lacks an element for each index on axis {axis} of {list(shape)}"
        )
    along = max((other for other in range(x.ndim) if other != axis), default=axis)
    block_size = 1 if along == axis else max(1, shape[along])
    blocks = [-(-n // block_size) if k == along else n for k, n in enumerate(shape)]
    spread = [p.broadcast_to(t.reshape(t.size, *[1] * (x.ndim - axis - 1)), blocks) for t in tables]
    return _blocked([x, *spread], codes, shape, along, block_size, dtype)


def _blocked(
    operands: list[Value], codes: Codes, shape: Shape, axis: int, block_size: int, dtype: np.dtype
) -> Value:
    """Dequantise as a matrix. With more axes, that of the blocks is made the last one."""
    block_size = min(block_size, max(1, shape[axis]))
    if len(shape) == 2:
        block = (1, block_size) if axis else (block_size, 1)
        return p.dequantize(operands, Packing(shape, block, *codes), dtype)
    if axis == len(shape) - 1:
        rows = math.prod(shape[:-1])
        matrices = [x.reshape(rows, x.shape[-1]) for x in operands]
        return _blocked(matrices, codes, (rows, shape[-1]), 1, block_size, dtype).reshape(*shape)
    unpacked = [x if x.dtype in FLOATS else codes.at(x, p.iota(shape[-1])) for x in operands]
    moved = [p.moveaxis(x, axis, -1) for x in unpacked]
    y = _blocked(moved, codes._replace(bits=8), moved[0].shape, len(shape) - 1, block_size, dtype)
    return p.moveaxis(y, -1, axis)
