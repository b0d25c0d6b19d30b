"""Convolution and its two gradients as matrix products over unfolded windows.

Inputs are (batch, channels, *space) and weights (filters, channels / groups, *window).
"""

import math
from collections.abc import Iterator

import numpy as np

from outboard_kernels.cpu.memory import require_host_memory
from outboard_kernels.cpu.movement import overlap_add, windows
from outboard_kernels.program import Convolution, Shape

# Unfolding multiplies the input by the window's size, so take a few samples at a time.
_BATCH_BYTES = 4 << 20


def forward(x: np.ndarray, weight: np.ndarray, *, conv: Convolution) -> np.ndarray:
    filters = _as_matrices(weight, conv)
    result = np.empty(conv.output, x.dtype)
    for samples in _batches(conv, x.itemsize):
        np.matmul(filters, _unfold(x[samples], conv), out=_grouped(result[samples], conv))
    return result


def input_gradient(gradient: np.ndarray, weight: np.ndarray, *, conv: Convolution) -> np.ndarray:
    filters = _as_matrices(weight, conv).swapaxes(1, 2)
    result = np.empty(conv.input, gradient.dtype)
    for samples in _batches(conv, gradient.itemsize):
        result[samples] = _fold(filters @ _grouped(gradient[samples], conv), conv)
    return result


def weight_gradient(x: np.ndarray, gradient: np.ndarray, *, conv: Convolution) -> np.ndarray:
    result = np.zeros(conv.weight, x.dtype)
    for samples in _batches(conv, x.itemsize):
        columns = _unfold(x[samples], conv).swapaxes(2, 3)
        result += (_grouped(gradient[samples], conv) @ columns).sum(0).reshape(conv.weight)
    return result


def _batches(conv: Convolution, itemsize: int) -> Iterator[slice]:
    unfolded = conv.input[1] * math.prod(conv.window) * math.prod(conv.output[2:])
    sample_bytes = (unfolded + math.prod(_padded(conv)) + math.prod(conv.weight)) * itemsize
    require_host_memory(sample_bytes)
    count = max(1, _BATCH_BYTES // sample_bytes)
    return (slice(start, start + count) for start in range(0, conv.input[0], count))


def _as_matrices(weight: np.ndarray, conv: Convolution) -> np.ndarray:
    return weight.reshape(conv.groups, len(weight) // conv.groups, -1)


def _grouped(y: np.ndarray, conv: Convolution) -> np.ndarray:
    return y.reshape(len(y), conv.groups, y.shape[1] // conv.groups, -1)


def _padded(conv: Convolution) -> Shape:
    """The shape of one sample with its padding."""
    space = zip(conv.input[2:], conv.padding, strict=True)
    return (conv.input[1], *(extent + 2 * padding for extent, padding in space))


def _interior(conv: Convolution) -> tuple[slice, ...]:
    space = zip(conv.input[2:], conv.padding, strict=True)
    return (slice(None), slice(None), *(slice(pad, pad + extent) for extent, pad in space))


def _unfold(x: np.ndarray, conv: Convolution) -> np.ndarray:
    """(samples, groups, a group's channels * window, positions)."""
    if any(conv.padding):
        padded = np.zeros((len(x), *_padded(conv)), x.dtype)
        padded[_interior(conv)] = x
        x = padded
    rank = len(conv.window)
    view = windows(x, sizes=conv.window, strides=conv.strides, dilations=conv.dilations)
    view = np.moveaxis(view, (rank, rank + 1), (0, 1))
    return view.reshape(len(x), conv.groups, -1, math.prod(conv.output[2:]))


def _fold(columns: np.ndarray, conv: Convolution) -> np.ndarray:
    """The adjoint of `_unfold`."""
    rank, count = len(conv.window), len(columns)
    view = columns.reshape(count, conv.input[1], *conv.window, *conv.output[2:])
    view = np.moveaxis(view, (0, 1), (rank, rank + 1))
    shape = (count, *_padded(conv))
    padded = overlap_add(view, shape=shape, strides=conv.strides, dilations=conv.dilations)
    return padded[_interior(conv)]
