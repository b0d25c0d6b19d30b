import numpy as np

import outboard as ob
from support.ort import agreement, reference
from support.table import BF16, F16, F32, F64, Refusal, Sample, T, node, operator

NBITS, GATHER = "microsoft.MatMulNBits", "microsoft.GatherBlockQuantized"
SHUFFLED = np.random.default_rng(0).permutation(np.arange(64, dtype=np.int32) // 16)


def codes(*shape):
    return T(*shape, low=0, high=256, dtype=np.uint8)


def product(rows, K, N, bits, block_size, *optional):
    blocks = -(-K // block_size)
    inputs = T(*rows, K), codes(N, blocks, block_size * bits // 8), T(N, blocks), *optional
    return agreement(NBITS, *inputs, K=K, N=N, bits=bits, block_size=block_size)


def unpacked(x):
    return np.stack([x & 15, x >> 4], -1).reshape(len(x), -1).astype(float)


def in_numpy(a, b, scales, zero_points, groups=None):
    groups = np.arange(40) // 16 if groups is None else groups
    zero_points = unpacked(zero_points) if zero_points.dtype == np.uint8 else zero_points
    steps = unpacked(b)[:, :40] - zero_points[:, groups]
    return a @ (steps * scales[:, groups]).T


small = node(NBITS, K=40, N=5, block_size=16)
SMALL = codes(5, 3, 8), T(5, 3), T(5, 3, low=6, high=10)

operator(
    NBITS,
    *(product((rows,), 64, 7, bits, 32) for bits in (2, 4, 8) for rows in (1, 6)),
    *(product((2,), 80, 3, bits, 16, codes(3, -(-5 * bits // 8))) for bits in (2, 4, 8)),
    product((2, 3), 41, 9, 4, 16, None, None, T(9)),
    product((1,), 41, 9, 4, 16, T(9, 3, low=0, high=15)),
    product((3,), 64, 6, 4, 16, T(6, 4), SHUFFLED),
    product((7,), 64, 6, 4, 16, None, SHUFFLED),
    Sample(small, in_numpy, T(2, 40), *SMALL, dtypes=(F16, BF16, F32, F64)),
    Sample(small, in_numpy, T(2, 4, 40), *SMALL, SHUFFLED[:40] % 3, dtypes=(F16, F32)),
    # Beside g_idx, ONNX Runtime ignores packed zero points on a CPU.
    Sample(small, in_numpy, T(1, 40), *SMALL[:2], codes(5, 2), SHUFFLED[:40] % 3),
    Sample(small, lambda a, *_: np.zeros((2, 5)), T(2, 40), codes(0, 3, 8), T(0), gradient=False),
    Refusal(ob.ShapeError, "weights must have 5 x 24", small, T(2, 40), codes(5, 20), T(5, 3)),
    Refusal(ob.ShapeError, "scales must have 5 x 3", small, T(2, 40), codes(5, 3, 8), T(5, 2)),
    Refusal(ob.ShapeError, "points must have 5 x 2", small, T(2, 40), *SMALL[:2], codes(5, 3)),
    Refusal(ob.ShapeError, "39 != 40", small, T(2, 39), *SMALL),
    Refusal(ob.IndexOutOfRangeError, "block 3 is out", small, T(2, 40), *SMALL, SHUFFLED[:40]),
)


BNB4, NF4 = "microsoft.MatMulBnb4", {"K": 32, "N": 6, "block_size": 16, "quant_type": 1}


def bitsandbytes(rows, K, quant_type):
    inputs = T(rows, K), codes(3 * K), T(-(-6 * K // 16))
    return agreement(BNB4, *inputs, **NF4 | {"K": K, "quant_type": quant_type})


def untransposed(a, *weights):
    """ONNX Runtime does not heed `transB` on a CPU, so it gives only the matrix here."""
    return a @ reference(BNB4, **NF4)(np.eye(32), *weights)[0].T


operator(
    BNB4,
    bitsandbytes(1, 32, 0),
    bitsandbytes(6, 32, 1),
    bitsandbytes(2, 20, 1),
    bitsandbytes(2, 21, 0),
    Sample(node(BNB4, transB=0, **NF4), untransposed, T(2, 6), codes(96), T(12), dtypes=(F32,)),
)


def lookup(bits, indices, *zero_points):
    inputs = codes(6, 48 * bits // 8), np.array(indices), T(6, 3), *zero_points
    return agreement(GATHER, *inputs, bits=bits, block_size=16)


operator(
    GATHER,
    *(lookup(bits, [[5, 0], [-2, 0]]) for bits in (2, 4, 8)),
    *(lookup(bits, [1, 4], codes(6, -(-3 * bits // 8))) for bits in (2, 4, 8)),
    lookup(4, [1, 6, -7]),
    agreement(GATHER, codes(4, 3, 16), np.array(2), T(4, 3, 2), block_size=16, quantize_axis=2),
    Refusal(ob.ShapeError, "each block of 128", node(GATHER), codes(6, 8), np.array(0), T(6, 3)),
)
