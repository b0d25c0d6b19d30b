"""Convolution and its two gradients as matrix products over unfolded windows (im2col).

Inputs are (batch, channels, *space) and weights (filters, channels / groups, *window). In memory
the batch goes last, where it makes every copy's inner loop long even if the images are small.
Results keep that layout, and NumPy's elementwise operations hand it on to the next convolution.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from outboard_kernels.cpu import pieces
from outboard_kernels.cpu.movement import windows
from outboard_kernels.cpu.products import matmul, partial_sum_size
from outboard_kernels.program import Convolution, Shape

# Unfolding multiplies the input by the window's size, so it is done in slabs of a few output rows.
_SLAB_BYTES = 4 << 20
_MIN_COLUMNS = 512  # With fewer, BLAS spends its time packing the weights.


def forward(x: np.ndarray, weight: np.ndarray, *, conv: Convolution) -> np.ndarray:
    taps, filters = _taps(_padded(x, conv), conv), _grouped(weight, conv)
    result = np.empty(_batch_last(conv.output), x.dtype)
    for rows, columns in _slabs(conv, x.itemsize):
        matmul(filters, _unfold(taps, rows, conv), out=_grouped(result, conv)[..., columns])
    return np.moveaxis(result, -1, 0)


def input_gradient(gradient: np.ndarray, weight: np.ndarray, *, conv: Convolution) -> np.ndarray:
    filters = _grouped(weight, conv).swapaxes(1, 2)
    outputs = _grouped(np.moveaxis(gradient, 0, -1), conv)
    padded = np.zeros(_padded_shape(conv), gradient.dtype)
    taps = _taps(padded, conv)
    for rows, columns in _slabs(conv, gradient.itemsize):
        targets = _rows_of(taps, rows, conv)
        parts = matmul(filters, outputs[..., columns]).reshape(targets.shape)
        for tap in pieces.indices(conv.window):  # Windows overlap, but not within one tap.
            index: Any = (slice(None), *tap)
            pieces.add_to(targets[index], parts[index])
        del parts  # Otherwise it would stay in memory while the next slab's is computed.
    return np.moveaxis(padded[_interior(conv)], -1, 0)


def weight_gradient(x: np.ndarray, gradient: np.ndarray, *, conv: Convolution) -> np.ndarray:
    taps, outputs = _taps(_padded(x, conv), conv), _grouped(np.moveaxis(gradient, 0, -1), conv)
    result = np.zeros(conv.weight, x.dtype)
    for rows, columns in _slabs(conv, x.itemsize):
        part = matmul(outputs[..., columns], _unfold(taps, rows, conv).swapaxes(1, 2))
        pieces.add_to(result, part.reshape(conv.weight))
        del part
    return result


def scratch_size(primitive: str, conv: Convolution, dtype: np.dtype) -> int:
    """Return the most elements that the primitive holds, beside its operands and its result."""
    rows, columns = _slab_shape(conv, dtype.itemsize)
    columns *= min(rows, conv.output[2])
    filters, taps = conv.weight[0] // conv.groups, math.prod(conv.weight[1:])
    rearranged = math.prod(_padded_shape(conv)) + math.prod(conv.weight)
    if primitive != "conv":
        rearranged += math.prod(conv.output)
    factors = {
        "conv": ((filters, taps), (taps, columns)),
        "conv_input_gradient": ((taps, filters), (filters, columns)),
        "conv_weight_gradient": ((filters, columns), (columns, taps)),
    }[primitive]
    return rearranged + conv.groups * taps * columns + partial_sum_size(*factors, dtype)


def _slab_shape(conv: Convolution, itemsize: int) -> tuple[int, int]:
    """Return how many output rows a slab has, and how many columns each row unfolds to."""
    columns = conv.output[0] * math.prod(conv.output[3:])
    row_bytes = conv.input[1] * math.prod(conv.window) * columns * itemsize
    return max(_SLAB_BYTES // row_bytes, -(-_MIN_COLUMNS // columns)), columns


def _slabs(conv: Convolution, itemsize: int) -> Iterator[tuple[slice, slice]]:
    """Yield each slab as a range of output rows, and the range of columns that those unfold to."""
    count, columns = _slab_shape(conv, itemsize)
    for start in range(0, conv.output[2], count):
        pieces.yield_point()
        yield slice(start, start + count), slice(start * columns, (start + count) * columns)


def _batch_last(shape: Shape) -> Shape:
    return (*shape[1:], shape[0])


def _grouped(x: np.ndarray, conv: Convolution) -> np.ndarray:
    """Reshape `x` to (groups, channels of a group, all other axes merged)."""
    return pieces.reshaped(x, (conv.groups, len(x) // conv.groups, -1))


def _padded_shape(conv: Convolution) -> Shape:
    space = (n + 2 * padding for n, padding in zip(conv.input[2:], conv.padding, strict=True))
    return _batch_last((*conv.input[:2], *space))


def _interior(conv: Convolution) -> tuple[slice, ...]:
    space = zip(conv.input[2:], conv.padding, strict=True)
    return (slice(None), *(slice(padding, padding + extent) for extent, padding in space))


def _padded(x: np.ndarray, conv: Convolution) -> np.ndarray:
    x = np.moveaxis(x, 0, -1)
    if not any(conv.padding):
        return x if x.flags.c_contiguous else pieces.copied(x)
    padded = np.zeros(_padded_shape(conv), x.dtype)
    pieces.assign(padded[_interior(conv)], x)
    return padded


def _taps(padded: np.ndarray, conv: Convolution) -> np.ndarray:
    """Return a view of the windows, in the shape (channels, *window, *positions, batch)."""
    rank = len(conv.window)
    geometry = {"sizes": conv.window, "strides": conv.strides, "dilations": conv.dilations}
    view = windows(np.moveaxis(padded, -1, 0), **geometry)
    return np.moveaxis(view, (rank, rank + 1), (-1, 0))


def _rows_of(taps: np.ndarray, rows: slice, conv: Convolution) -> np.ndarray:
    return taps[(*[slice(None)] * (1 + len(conv.window)), rows)]


def _unfold(taps: np.ndarray, rows: slice, conv: Convolution) -> np.ndarray:
    """Return a slab as matrices: (groups, a group's channels * window, positions * batch)."""
    return pieces.reshaped(
        _rows_of(taps, rows, conv), (conv.groups, math.prod(conv.weight[1:]), -1)
    )
