"""Kernels for packed matrices. They unpack one tile at a time, which stays in the cache."""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from outboard_kernels.cpu import pieces, products
from outboard_kernels.cpu.pieces import Tile
from outboard_kernels.dtypes import FLOAT32, UINT8, UINT16, computed_in
from outboard_kernels.packing import CODEBOOKS, Packing
from outboard_kernels.program import Spec

_TILE = 1 << 19  # elements; smaller tiles spend more time in Python than they save in the cache
# With up to this many rows, scaling each block's sum is cheaper than scaling each element.
_FEW_ROWS = 3


def dequantize(*matrix: np.ndarray, packing: Packing, dtype: np.dtype) -> np.ndarray:
    out = np.empty(packing.shape, dtype)
    weights = _Matrix(packing, computed_in(dtype), *matrix)
    for tile in _tiles(packing, 1):
        out[tile] = weights.elements(tile)
    return out


def matmul(x: np.ndarray, *matrix: np.ndarray, packing: Packing, inner_axis: int) -> np.ndarray:
    """Multiply `x` by the matrix, or with an `inner_axis` of 1 by its transpose."""
    wide = computed_in(x.dtype)
    weights, rows = _Matrix(packing, wide, *matrix), pieces.converted(x, wide)
    out = np.zeros((len(x), packing.shape[1 - inner_axis]), wide)
    for tile in _tiles(packing, len(x)):
        factor, target = rows[:, tile[inner_axis]], out[:, tile[1 - inner_axis]]
        if len(x) <= _FEW_ROWS and weights.has_whole_blocks(tile, inner_axis):
            target += weights.product_by_blocks(factor, tile, inner_axis)
        else:
            target += products.matmul(factor, _inner_first(weights.elements(tile), inner_axis))
    return out if wide == x.dtype else pieces.converted(out, x.dtype)


def scratch_bytes(packing: Packing, result: Spec, x: Spec | None = None) -> int:
    """Return a bound on the working memory of `dequantize` or, given its `x`, of `matmul`."""
    tile = min(math.prod(packing.shape), _TILE)
    # A tile's codes and elements, and its scales or zero points, may be alive twice over.
    size = 4 * tile + (x.size + 2 * result.size if x else 0)
    return size * computed_in(result.dtype).itemsize


def _tiles(packing: Packing, rows: int) -> Iterator[Tile]:
    """Cover the matrix with tiles of whole blocks, for a product with so many rows.

    A wide tile is read fastest. But BLAS rearranges those rows for each tile, so a tile is at least
    as tall as they are many, until it is square.
    """
    side = math.isqrt(_TILE)
    down, across = (block if block <= side else 1 for block in packing.block)
    across = math.lcm(across, packing.codes_per_byte)
    width = min(packing.shape[1], _multiple(_TILE // max(down, min(rows, side)), across))
    return pieces.blocks(packing.shape, (_multiple(_TILE // width, down), width))


def _multiple(at_most: int, step: int) -> int:
    return max(1, at_most // step) * step


class _Matrix:
    def __init__(
        self,
        packing: Packing,
        dtype: np.dtype,
        codes: np.ndarray,
        scales: np.ndarray,
        zero_points: np.ndarray | None = None,
        groups: np.ndarray | None = None,
    ) -> None:
        self._packing = packing
        self._dtype = dtype  # to compute in
        self._codes = codes.view(UINT8)
        self._scales = scales
        self._zero_points = zero_points
        self._groups = groups

    def elements(self, tile: Tile) -> np.ndarray:
        elements = self._unpacked(self._codes, tile)
        scales, zero_points = self._of_blocks(tile)
        elements -= self._for_each_element(zero_points, tile) if zero_points.ndim else zero_points
        elements *= self._for_each_element(scales, tile)
        return elements

    def has_whole_blocks(self, tile: Tile, axis: int) -> bool:
        """Return whether the tile consists of blocks that each lie along this axis."""
        block, part = self._packing.block, tile[axis]
        is_aligned = part.start % block[axis] == part.stop % block[axis] == 0
        return is_aligned and block[axis] > block[1 - axis] == 1 and self._groups is None

    def product_by_blocks(self, x: np.ndarray, tile: Tile, axis: int) -> np.ndarray:
        """Multiply by each block's codes, and apply its zero point and scale to that one sum."""
        codes = _inner_first(self._unpacked(self._codes, tile), axis)
        scales, zero_points = (_inner_first(table, axis) for table in self._of_blocks(tile))
        terms = x.reshape(len(x), len(scales), 1, -1)
        sums = (terms @ codes.reshape(len(scales), -1, codes.shape[1]))[:, :, 0]
        sums -= terms.sum(3) * zero_points
        return np.einsum("mbn,bn->mn", sums, scales)

    def _of_blocks(self, tile: Tile) -> tuple[np.ndarray, np.ndarray]:
        """Return the scales and zero points of the blocks that reach into a tile."""
        packing, zero_points = self._packing, self._zero_points
        blocks = tuple(map(_blocks_in, tile, packing.block))
        if self._groups is not None:
            blocks = blocks[0], slice(0, self._scales.shape[1])
        if zero_points is None:
            zero_points = np.array(packing.zero_point + packing.sign_bit)
        elif zero_points.dtype == UINT8:
            zero_points = self._unpacked(zero_points, blocks)
        else:
            zero_points = zero_points[blocks].astype(self._dtype) + packing.sign_bit
        scales = self._scales[blocks].astype(self._dtype, copy=False)
        return scales, zero_points.astype(self._dtype, copy=False)

    def _for_each_element(self, table: np.ndarray, tile: Tile) -> np.ndarray:
        """Repeat each block's entry over its part of the tile, unless broadcasting does that."""
        for axis, (part, block) in enumerate(zip(tile, self._packing.block, strict=True)):
            if axis == 1 and self._groups is not None:
                table = table.take(self._groups[part], axis)
            elif block > 1 and table.shape[axis] > 1:
                edges = (np.arange(table.shape[axis] + 1) + part.start // block) * block
                table = table.repeat(np.diff(edges.clip(part.start, part.stop)), axis)
        return table

    def _unpacked(self, packed: np.ndarray, tile: Tile) -> np.ndarray:
        """Return a tile of packed codes as floats, made unsigned."""
        packing, (rows, columns) = self._packing, tile
        data = packed[rows, _blocks_in(columns, packing.codes_per_byte)]
        if packing.codebook:
            codes = _pairs(packing.codebook).take(data, 0).reshape(len(data), -1)
        else:
            codes = _one_to_a_byte(data, packing.bits)
        if packing.is_signed:
            codes = codes ^ packing.sign_bit
        first = columns.start % packing.codes_per_byte
        wanted = codes[:, first : first + columns.stop - columns.start]
        return wanted.astype(self._dtype, copy=False)


def _one_to_a_byte(data: np.ndarray, bits: int) -> np.ndarray:
    """Spread codes out. Each round gives every byte another, for the upper half of its codes."""
    width = 8
    while (width := width // 2) >= bits:
        pairs = data.astype(UINT16, order="C")
        pairs |= pairs << (8 - width)
        pairs &= 0x0101 * (2**width - 1)
        data = pairs.view(UINT8)
    return data


@functools.cache
def _pairs(codebook: str) -> np.ndarray:
    """Return the two numbers that each byte stands for."""
    return np.array(list(itertools.product(CODEBOOKS[codebook], repeat=2)), FLOAT32)


def _blocks_in(part: slice, block: int) -> slice:
    return slice(part.start // block, -(-part.stop // block))


def _inner_first(matrix: np.ndarray, inner_axis: int) -> np.ndarray:
    return matrix.T if inner_axis else matrix
