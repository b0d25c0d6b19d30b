"""Quantised matrices whose integers, called codes, share bytes.

The primitives "dequantize" and "packed_matmul" take such a matrix as these operands:

    codes        rows of uint8 or int8, with the first code in the lowest bits of the first byte
    scales       floats, one for each block
    zero_points  optional: floats like the scales, or uint8 that are packed like the codes
    groups       optional: int64[columns], which gives each column's block, if they are shuffled

An element of the matrix is `(code - zero_point) * scale`.
"""

from typing import NamedTuple

from outboard_kernels.program import Shape

# In these formats of bitsandbytes, a code of 4 bits stands for a number, and a byte's first code is
# in its highest bits.
_FP4 = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
CODEBOOKS: dict[str, tuple[float, ...]] = {
    "fp4": (*_FP4, *(-number for number in _FP4)),
    "nf4": (
        -1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0,
        0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1,
    ),
}  # fmt: skip


class Packing(NamedTuple):
    shape: Shape  # of the matrix; a row of codes may have bytes to spare
    block: Shape  # the rows and columns that share a scale; the last block may be cut short
    bits: int  # 2, 4 or 8
    is_signed: bool  # If true, codes and packed zero points are in two's complement.
    zero_point: int  # that of all blocks, unless an operand gives theirs
    codebook: str = ""  # if the codes do not stand for themselves

    @property
    def codes_per_byte(self) -> int:
        return 8 // self.bits

    @property
    def sign_bit(self) -> int:
        """The bit to flip in a code, which adds this much to it and so makes it unsigned."""
        return self.is_signed << (self.bits - 1)
