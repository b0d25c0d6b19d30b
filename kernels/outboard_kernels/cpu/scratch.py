"""The memory that a kernel takes while it runs, beside its operands and its result."""

from collections.abc import Sequence

from outboard_kernels.cpu import (
    attention,
    convolution,
    elementwise,
    packed,
    pieces,
    products,
    reductions,
    sorting,
)
from outboard_kernels.dtypes import FLOAT32, FLOAT64, FLOATS, HALVES, INT64, computed_in
from outboard_kernels.program import Instruction, Spec

# Each of these kernels makes this many intermediate arrays of its result's size.
_INTERMEDIATES = {"subtract_peak": 2, "where": 1}
# Most instructions use these primitives, which need scratch memory only for 16-bit floats.
WITHOUT_SCRATCH = frozenset(elementwise.KERNELS.keys() - {*_INTERMEDIATES, "erf"})


def scratch_bytes(
    instruction: Instruction, operands: Sequence[Spec], suit_blas: Sequence[bool]
) -> int:
    """Return an upper bound, which holds for any layout of operands but those that `suit_blas`."""
    primitive, result = instruction.primitive, instruction.spec
    wide = computed_in(result.dtype)
    piece = min(result.size, pieces.PIECE)
    if primitive in elementwise.PRIMITIVES:
        blocks = 3 * min(piece, elementwise.BLOCK) * wide.itemsize if primitive == "erf" else 0
        return piece * _elementwise_bytes(instruction, operands) + blocks
    match primitive:
        case "matmul":
            a, b = operands
            size = products.partial_sum_size(a.shape, b.shape, wide) if result.size else 0
            copied = sum(x.size for x, suits in zip(operands, suit_blas, strict=True) if not suits)
            size += min(copied, products.largest_copy_size())
            return size * wide.itemsize + _widened_bytes(result, operands)
        case "conv" | "conv_input_gradient" | "conv_weight_gradient":
            size = convolution.scratch_size(primitive, instruction.param("conv"), wide)
            return size * wide.itemsize + _widened_bytes(result, operands)
        case "attention" | "attention_gradient":
            return attention.scratch_bytes(instruction, operands, suit_blas)
        case "dequantize":
            return packed.scratch_bytes(instruction.param("packing"), result)
        case "packed_matmul":
            return packed.scratch_bytes(instruction.param("packing"), result, operands[0])
        case "overlap_add":
            return _widened_bytes(result, operands)
        case "reduce":
            return reductions.scratch_size(operands[0], result) * wide.itemsize
        case "cumsum":
            return 2 * piece * (FLOAT64 if result.dtype in FLOATS else wide).itemsize
        case "argsort":
            length = result.shape[instruction.param("axis")]
            return sorting.scratch_bytes(result.size, length, operands[0].dtype)
        case "gather" | "iota" | "random_bits" if result.size > pieces.PIECE:
            return piece * INT64.itemsize
    return 0


def _elementwise_bytes(instruction: Instruction, operands: Sequence[Spec]) -> int:
    """Return the scratch bytes that an elementwise kernel takes for each element of a piece."""
    primitive, result = instruction.primitive, instruction.spec
    is_tiled = result.size > pieces.PIECE
    if primitive == "cast":
        is_saturating = operands[0].dtype in FLOATS and result.dtype not in FLOATS
        widened = FLOAT32.itemsize * (operands[0].dtype in HALVES)
        return is_tiled * result.dtype.itemsize + is_saturating * (1 + widened)
    count = _INTERMEDIATES.get(primitive, 0)
    if primitive == "where":
        return (count + is_tiled) * result.dtype.itemsize
    if result.dtype in HALVES:
        count += len(operands) + 1
    return count * computed_in(result.dtype).itemsize


def _widened_bytes(result: Spec, operands: Sequence[Spec]) -> int:
    """Return the size of the float32 copies made by a kernel that widens whole 16-bit arrays."""
    if result.dtype not in HALVES:
        return 0
    return FLOAT32.itemsize * (result.size + sum(x.size for x in operands if x.dtype in HALVES))
