"""Slow, plain definitions of layers, to compare ours with."""

import numpy as np
import scipy.signal


def per_axis(setting, rank):
    return tuple(setting) if isinstance(setting, tuple | list) else (setting,) * rank


def pad_space(x, padding, value=0.0):
    widths = [per_axis(width, 2) for width in per_axis(padding, x.ndim - 2)]
    return np.pad(x, [(0, 0), (0, 0), *widths], constant_values=value)


def conv(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    rank = x.ndim - 2
    dilation = per_axis(dilation, rank)
    spread = np.zeros((*weight.shape[:2], *((np.array(weight.shape[2:]) - 1) * dilation + 1)))
    spread[(..., *(slice(None, None, d) for d in dilation))] = weight
    group_of = np.arange(len(weight)) // (len(weight) // groups)
    dense = np.array(
        [
            [
                scipy.signal.correlate(np.split(sample, groups)[group], kernel, "valid", "direct")[
                    0
                ]
                for kernel, group in zip(spread, group_of, strict=True)
            ]
            for sample in pad_space(x, padding)
        ]
    )
    y = dense[(..., *(slice(None, None, s) for s in per_axis(stride, rank)))]
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


def pool(reduce, x, size, stride=None, padding=0, dilation=1, fill=np.nan):
    """`reduce` takes an array and axes, and sees `fill` in the padding."""
    rank = x.ndim - 2
    size, dilation = np.array(per_axis(size, rank)), np.array(per_axis(dilation, rank))
    stride = size if stride is None else np.array(per_axis(stride, rank))
    x, span = pad_space(x.astype(np.float64), padding, fill), (size - 1) * dilation + 1
    y = np.empty((*x.shape[:2], *((x.shape[2:] - span) // stride + 1)))
    for position in np.ndindex(y.shape[2:]):
        starts = position * stride
        window = x[(..., *map(slice, starts, starts + span, dilation))]
        y[(..., *position)] = reduce(window, tuple(range(2, x.ndim)))
    return y


def standardize(x, axes, epsilon=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)
