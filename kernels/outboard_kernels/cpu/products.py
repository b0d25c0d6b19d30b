"""Matrix products, block by block if they are long."""

import math

import numpy as np

from outboard_kernels.cpu import pieces
from outboard_kernels.dtypes import FLOAT32, FLOAT64
from outboard_kernels.program import Shape

# This many multiplications take as long as one element of a piece. BLAS takes only floats.
_MULTIPLICATIONS = {FLOAT32: 4096, FLOAT64: 2048}
_PLAIN_MULTIPLICATIONS = 16
_READS = 8  # A product reads this many elements of its operands in that time.
# Splitting the inner axis costs a pass over the result, so blocks are this much deeper than wide.
_DEPTH_RATIO = 4
_FEW_ROWS, _LARGE_MATRIX = 3, 1 << 14


def matmul(a: np.ndarray, b: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Multiply two stacks of matrices that have the same leading axes."""
    if a.size * b.shape[-1] <= pieces.PIECE * _PLAIN_MULTIPLICATIONS:
        if not 1 < a.shape[-2] <= _FEW_ROWS:
            return np.matmul(a, b, out=out)
        out = np.empty((*a.shape[:-1], b.shape[-1]), a.dtype) if out is None else out
        np.matmul(*as_blas_prefers(a, b, out))
        return out
    *batch, height, inner = a.shape
    extents = height, b.shape[-1], inner
    if math.prod(batch) * _cost(extents, a.dtype) <= pieces.PIECE:
        return np.matmul(_for_blas(a), _for_blas(b), out=out)
    out = np.empty((*batch, height, b.shape[-1]), a.dtype) if out is None else out
    block = _block(extents, a.dtype)
    for matrices in pieces.tiles(tuple(batch), _cost(block, a.dtype)):
        for rows, columns, terms in pieces.blocks(extents, block):
            left = _for_blas(a[*matrices, rows, terms])
            right = _for_blas(b[*matrices, terms, columns])
            target = out[*matrices, rows, columns]
            if terms.start == 0:
                np.matmul(left, right, out=target)
            else:
                target += np.matmul(left, right)
    return out


def partial_sum_size(a: Shape, b: Shape, dtype: np.dtype) -> int:
    """Return the size of the temporary that a product needs if its inner axis is split, or 0."""
    height, width, depth = _block((a[-2], b[-1], a[-1]), dtype)
    return height * width if depth < a[-1] else 0


def largest_copy_size() -> int:
    """Return the most elements that are copied at once from operands that BLAS cannot read."""
    return pieces.PIECE * _READS


def as_blas_prefers(*matrices: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return views of a product's operands and its result, with which it is fastest.

    BLAS repacks a matrix to multiply another by it, but not a vector. So few rows go one by one.
    """
    a, b, out = matrices
    is_large = b.shape[-2] * b.shape[-1] >= _LARGE_MATRIX and b.itemsize in b.strides[-2:]
    if is_large and 1 < a.shape[-2] <= _FEW_ROWS:
        return a[..., None, :], b[..., None, :, :], out[..., None, :]
    return matrices


def _block(extents: Shape, dtype: np.dtype) -> Shape:
    """Return the rows, columns and terms of a block whose product is at most one piece of work."""
    block = list(extents)
    while _cost(tuple(block), dtype) > pieces.PIECE:
        sides = [block[0] - 1, block[1] - 1, (block[2] - 1) / _DEPTH_RATIO]
        longest = sides.index(max(sides))
        block[longest] = -(-block[longest] // 2)
    return tuple(block)


def _cost(block: Shape, dtype: np.dtype) -> float:
    height, width, depth = block
    multiplying = math.prod(block) / _MULTIPLICATIONS.get(dtype, _PLAIN_MULTIPLICATIONS)
    reading = (height * depth + depth * width + height * width) / _READS
    return max(1, multiplying, reading)


def _for_blas(x: np.ndarray) -> np.ndarray:
    """Return `x`, or a copy unless its rows or columns are contiguous and do not overlap."""
    (height, width), (down, across) = x.shape[-2:], x.strides[-2:]
    by_rows = across == x.itemsize and (down >= width * x.itemsize or height == 1)
    by_columns = down == x.itemsize and (across >= height * x.itemsize or width == 1)
    return x if by_rows or by_columns else np.ascontiguousarray(x)
