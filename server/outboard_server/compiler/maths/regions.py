"""Pooling boxes of (batch, channels, height, width) into grids of one size.

A box is (left, top, right, bottom). The bins' samples are laid out on the axes
(box, bin row, bin column, sample row, sample column), as many for each box as the largest needs.
"""

import functools
import math
from collections.abc import Iterator
from typing import Literal

from outboard_kernels.dtypes import INT64
from outboard_protocol.errors import InvalidArgumentError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import interpolation
from outboard_server.compiler.maths.indexing import ravel
from outboard_server.compiler.primitives import Value

_SAMPLE_AXES = (3, 4)


def split_images(rois: Value) -> tuple[Value, Value]:
    """Split rows of (image, left, top, right, bottom) into the boxes and their images' indices."""
    if rois.shape[1:] != (5,):
        raise ShapeError(f"each region must be (image, left, top, right, bottom), not {rois}")
    images, boxes = p.split(rois, [1, 4], 1)
    return boxes, p.squeeze(images, 1).astype(INT64)


def align(
    x: Value,
    boxes: Value,
    images: Value,
    bins: tuple[int, int],
    scale: float,
    samples: int,
    mode: Literal["avg", "max"] = "avg",
    *,
    half_pixel: bool = False,
) -> Value:
    """Return the mean of each bin's bilinear samples, or the maximum of their weighted corners.

    A bin has `samples` along each axis or, if that is not positive, one for each element.
    """
    images = _checked_images(x, boxes, images, bins)
    taps, counts, taken = [], [], []
    for axis, start, end in _sides(p.widened(boxes) * scale - (0.5 if half_pixel else 0.0)):
        extent = x.shape[2 + axis]
        step = (end - start if half_pixel else p.maximum(end - start, 1)) / bins[axis]
        count = p.full(step.shape, samples, step.dtype) if samples > 0 else p.ceil(step)
        sample = _counting(samples if samples > 0 else _most(count), 3 + axis).astype(step.dtype)
        counts.append(p.maximum(count, 1))
        taken.append(sample < count)
        first = start + _counting(bins[axis], 1 + axis).astype(step.dtype) * step
        position = first + (sample + 0.5) * step / counts[-1]
        kept = taken[-1] & (position >= -1) & (position <= extent)
        inside = interpolation.clamped(position, extent)
        around = interpolation.taps_around(inside, interpolation.LINEAR)
        taps.append([tap.only_where(kept) for tap in around])

    if mode == "max":
        peaks = functools.reduce(p.maximum, interpolation.weighted_corners(x, images, taps))
        y = _largest(peaks, taken[0] & taken[1])
    else:
        total = interpolation.interpolate(x, images, taps).sum(_SAMPLE_AXES, keepdims=True)
        y = p.squeeze(total / p.expand_dims(counts[0] * counts[1], -1), _SAMPLE_AXES)
    return p.moveaxis(y, -1, 1).astype(p.floating(x).dtype)


def max_pool(x: Value, boxes: Value, images: Value, bins: tuple[int, int], scale: float) -> Value:
    """Return each bin's maximum, with boxes rounded to whole elements. An empty bin yields 0."""
    images = _checked_images(x, boxes, images, bins)
    scaled = p.widened(boxes) * scale
    indices, taken = [], []
    for axis, start, end in _sides((p.sign(scaled) * p.floor(abs(scaled) + 0.5)).astype(INT64)):
        extent, length = x.shape[2 + axis], p.maximum(end - start + 1, 1)
        number = _counting(bins[axis], 1 + axis)
        first = interpolation.clamped(start + number * length // bins[axis], extent + 1)
        rounded_up = ((number + 1) * length + bins[axis] - 1) // bins[axis]
        stop = interpolation.clamped(start + rounded_up, extent + 1)
        index = first + _counting(_most(stop - first), 3 + axis)
        indices.append(interpolation.clamped(index, extent))
        taken.append(index < stop)
    batch, channels, height, width = x.shape
    pixels = p.moveaxis(p.floating(x), 1, -1).reshape(batch * height * width, channels)
    picked = p.gather(pixels, ravel([images, *indices], [batch, height, width]), 0)
    return p.moveaxis(_largest(picked, taken[0] & taken[1]), -1, 1)


def _checked_images(x: Value, boxes: Value, images: Value, bins: tuple[int, int]) -> Value:
    if x.ndim != 4 or 0 in x.shape[2:]:
        raise ShapeError(f"needs a batch of images that have a height and a width, and got {x}")
    if images.ndim != 1 or boxes.shape != (images.size, 4):
        raise ShapeError(f"needs 4 sides and an image for each box, and got {boxes} and {images}")
    if min(bins) < 1:
        raise InvalidArgumentError(f"the pooled height and width must be positive, not {bins}")
    images = p.checked_indices(images, x.shape[0], wrap=False, noun="batch index")
    return p.expand_dims(images, (1, 2, 3, 4))


def _sides(boxes: Value) -> Iterator[tuple[int, Value, Value]]:
    """Yield each spatial axis, with where the boxes start and end along it."""
    left, top, right, bottom = p.split(p.expand_dims(boxes, (2, 3, 4)), [1] * 4, 1)
    yield 0, top, bottom
    yield 1, left, right


def _counting(length: int, axis: int) -> Value:
    return p.iota(length).reshape(length, *[1] * (4 - axis))


def _most(counts: Value) -> int:
    """Return the largest count, or 1. It decides a shape, so reading it ends a segment."""
    return max(1, int(counts.astype(INT64).max().read()))


def _largest(samples: Value, taken: Value) -> Value:
    taken = p.expand_dims(taken, -1)
    peak = p.reduce_max(p.where(taken, samples, -math.inf), _SAMPLE_AXES, ties="first")
    return p.where(taken.max(_SAMPLE_AXES), peak, 0)
