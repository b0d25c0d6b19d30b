"""Primitives that make, pick or move elements, on NumPy."""

import functools

import numpy as np
from numpy.lib.stride_tricks import as_strided

from outboard_kernels.program import Shape, Spec


def constant(*, data: bytes, spec: Spec) -> np.ndarray:
    return np.frombuffer(data, spec.dtype).reshape(spec.shape)


def random_bits(stream: np.ndarray, *, count: int) -> np.ndarray:
    """`count` words of Philox4x64-10, from a key (two words) and a draw's number (two more)."""
    counter = np.array([0, 0, *stream[2:]], np.uint64)
    return np.asarray(np.random.Philox(key=stream[:2], counter=counter).random_raw(count))


@functools.lru_cache(4096)  # Building them takes much longer than taking the view.
def _slices(starts: Shape, steps: Shape, counts: Shape) -> tuple[slice, ...]:
    stops = (start + step * n for start, step, n in zip(starts, steps, counts, strict=True))
    return tuple(
        slice(start, stop if stop >= 0 else None, step)
        for start, stop, step in zip(starts, stops, steps, strict=True)
    )


def strided_slice(x: np.ndarray, *, starts: Shape, steps: Shape, shape: Shape) -> np.ndarray:
    return x[_slices(starts, steps, shape)]


def pad(
    x: np.ndarray, fill: np.ndarray, *, starts: Shape, steps: Shape, shape: Shape
) -> np.ndarray:
    result = np.full_like(x, fill, shape=shape)
    result[_slices(starts, steps, x.shape)] = x
    return result


def windows(x: np.ndarray, *, sizes: Shape, strides: Shape, dilations: Shape) -> np.ndarray:
    """A view of shape (*sizes, *leading axes, *positions) of windows over the last axes."""
    lead = x.ndim - len(sizes)
    positions = [
        (extent - (size - 1) * dilation - 1) // stride + 1
        for extent, size, stride, dilation in zip(
            x.shape[lead:], sizes, strides, dilations, strict=True
        )
    ]
    spatial = np.array(x.strides[lead:])
    return as_strided(
        x.view(f"u{x.itemsize}"),  # as_strided does not know bfloat16
        (*sizes, *x.shape[:lead], *positions),
        (*(spatial * dilations), *x.strides[:lead], *(spatial * strides)),
    ).view(x.dtype)


def overlap_add(x: np.ndarray, *, shape: Shape, strides: Shape, dilations: Shape) -> np.ndarray:
    """Add each element of the windows `x` into the place that `windows` took it from."""
    sizes = x.shape[: len(strides)]
    result = np.zeros_like(x[(0,) * len(sizes)], shape=shape)  # and in the same layout
    targets = windows(result, sizes=sizes, strides=strides, dilations=dilations)
    for tap in np.ndindex(*sizes):  # windows overlap, but one tap of them all does not
        target = targets[tap]
        target += x[tap]
    return result


def scatter(
    x: np.ndarray, indices: np.ndarray, updates: np.ndarray, *, axis: int, operation: str
) -> np.ndarray:
    result = np.array(x, order="C")
    getattr(np, operation).at(result, (*[slice(None)] * axis, indices), updates)
    return result
