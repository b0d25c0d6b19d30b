"""The CPU's kernels for packed matrices agree with plain unpacking, wherever their tiles end."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

from outboard_kernels.cpu import packed
from outboard_kernels.packing import Packing
from outboard_kernels.program import Spec


def pack(codes, bits):
    padded = np.pad(codes % 2**bits, [(0, 0), (0, -codes.shape[1] % (8 // bits))])
    shifted = padded.reshape(len(codes), -1, 8 // bits) << np.arange(0, 8, bits)
    return shifted.sum(2).astype(np.uint8)


@pytest.mark.parametrize("seed", range(60))
def test_random_matrices(monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(packed, "_TILE", int(rng.choice([1, 70, 300])))
    shape, bits, is_signed = rng.choice([1, 16, 37, 48], 2), rng.choice([2, 4, 8]), seed % 2 == 1
    block = rng.permutation([1, rng.choice([1, 3, 8, 16, 50])])
    packing = Packing(tuple(shape.tolist()), tuple(block.tolist()), int(bits), is_signed, 1)
    codes, zero_points = (
        rng.integers(0, 2**bits, extents) - packing.sign_bit
        for extents in (shape, -(-shape // block))
    )
    scales = rng.normal(size=zero_points.shape)
    given = [[], [pack(zero_points, bits)], [zero_points.astype(float)]][seed % 3]
    blocks = np.ix_(*(np.arange(n) // size for n, size in zip(shape, block, strict=True)))
    expected = (codes - (zero_points[blocks] if given else 1)) * scales[blocks]

    matrix = [pack(codes, bits), scales, *given]
    assert_allclose(packed.dequantize(*matrix, packing=packing, dtype=scales.dtype), expected)
    for axis, weights in enumerate([expected, expected.T]):
        x = rng.normal(size=(rng.choice([1, 2, 9]), len(weights)))
        got = packed.matmul(x, *matrix, packing=packing, inner_axis=axis)
        assert_allclose(got, x @ weights, atol=1e-9)


@pytest.mark.parametrize("block", [(1, 32), (32, 1), (1, 1)])
@pytest.mark.parametrize("rows", [1, 64])
def test_a_product_takes_no_more_memory_than_it_declares(rows, block):
    packing = Packing((2048, 4096), block, 4, True, 0)
    scales = np.ones((2048 // block[0], 4096 // block[1]), np.float16)
    matrix, x = [np.ones((2048, 2048), np.uint8), scales, scales], np.ones((rows, 4096), np.float16)
    tracemalloc.start()
    y = packed.matmul(x, *matrix, packing=packing, inner_axis=1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    bound = packed.scratch_bytes(packing, Spec(y.dtype, y.shape), Spec(x.dtype, x.shape))
    assert peak - y.nbytes <= bound < 2048 * 4096 * 4
