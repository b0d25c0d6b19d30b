"""Lowers the primitives on packed matrices, as `builder` does the others."""

from collections.abc import Callable, Sequence

import numpy as np

from outboard_kernels.cuda.builder import Builder
from outboard_kernels.cuda.expressions import Expr
from outboard_kernels.cuda.fixed import launch
from outboard_kernels.cuda.plan import THREADS, Launch, aligned
from outboard_kernels.cuda.views import View
from outboard_kernels.dtypes import INT32, INT64, UINT8, UINT32, computed_in
from outboard_kernels.packing import CODEBOOKS, Packing
from outboard_kernels.program import Spec

# A fused product unpacks the matrix for each row. With more, cuBLAS is worth writing it out once.
_FEW_ROWS = 4
_CHUNK_ROWS = 32  # the rows of the matrix that one thread sums
_WARP = 32


def dequantize(
    builder: Builder, result: Spec, *operands: Expr, packing: Packing, **_: object
) -> View:
    matrix, out = list(map(builder.dense, operands)), builder.scratch(result)
    threads = packing.shape[0] * _words(matrix, packing)
    return builder.call(_launch("dequantize.cu", threads, [out], [], matrix, packing), out)


def matmul(
    builder: Builder, result: Spec, x: Expr, *operands: Expr, packing: Packing, inner_axis: int
) -> Expr:
    rows = x.shape[0]
    if rows > _FEW_ROWS:
        weights = dequantize(builder, Spec(x.dtype, packing.shape), *operands, packing=packing)
        return builder.matmul(result, x, weights.transpose((inner_axis, 1 - inner_axis)))
    x, *matrix = map(builder.dense, (x, *operands))
    if inner_axis == 1:
        out, threads = builder.scratch(result), aligned(result.size * _WARP, THREADS)
        return builder.call(
            _launch("packed_rows.cu", threads, [out, x], [rows], matrix, packing), out
        )
    chunks, wide = -(-packing.shape[0] // _CHUNK_ROWS), computed_in(x.dtype)
    sums = builder.scratch(Spec(wide, (chunks, *result.shape)))
    threads, sizes = chunks * rows * _words(matrix, packing), [rows, _CHUNK_ROWS]
    builder.call(_launch("packed_columns.cu", threads, [sums, x], sizes, matrix, packing), sums)
    if chunks > 1:
        sums = builder.reduce(Spec(wide, (1, *result.shape)), sums, operation="add", axes=(0,))
    return builder.cast(sums.transpose((1, 2)), result.dtype)


PRIMITIVES: dict[str, Callable[..., Expr]] = {"dequantize": dequantize, "packed_matmul": matmul}


def _word(matrix: Sequence[View], packing: Packing) -> np.dtype:
    """Return the dtype that codes are read as: 32 bits, if each row is made of such words."""
    fits = matrix[0].shape[1] % UINT32.itemsize == packing.shape[1] * packing.bits % 32 == 0
    return UINT32 if fits else UINT8


def _codes_per_word(matrix: Sequence[View], packing: Packing) -> int:
    return _word(matrix, packing).itemsize * packing.codes_per_byte


def _words(matrix: Sequence[View], packing: Packing) -> int:
    return -(-packing.shape[1] // _codes_per_word(matrix, packing))


def _launch(
    file: str,
    threads: int,
    views: list[View],
    sizes: list[int],
    matrix: Sequence[View],
    packing: Packing,
) -> Launch:
    # The scales stand in for the operands that are absent, which the kernel does not read.
    codes, scales, zero_points, groups = [*matrix, matrix[1], matrix[1]][:4]
    word, has_groups, dtype = _word(matrix, packing), len(matrix) > 3, views[-1].dtype
    is_aligned = packing.block[1] % _codes_per_word(matrix, packing) == 0
    largest = max(codes.spec.size * packing.codes_per_byte, *(view.spec.size for view in views))
    macros: dict[str, object] = {
        "T": dtype,
        "Real": computed_in(dtype),
        "Word": word,
        "Scale": scales.dtype,
        "ZeroPoint": zero_points.dtype,
        "Index": INT32 if largest < 1 << 30 else INT64,
        "BITS": packing.bits,
        "HAS_ZERO_POINTS": len(matrix) > 2,
        "HAS_GROUPS": has_groups,
        "WORD_IN_ONE_BLOCK": is_aligned and not has_groups,
    }
    if packing.codebook:
        macros["CODEBOOK"] = ", ".join(map(str, CODEBOOKS[packing.codebook]))
    strides = codes.shape[1] // word.itemsize, scales.shape[1], zero_points.shape[1]
    layout = [*packing.shape, *packing.block, *strides, packing.sign_bit, packing.zero_point]
    views = [*views, codes, scales, zero_points, groups]
    return launch(["packed.cuh", file], threads, views, [*sizes, *layout], macros)
