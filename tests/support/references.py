"""Slow, plain definitions of layers, to compare ours with."""

import numpy as np
import onnx.reference
import scipy.ndimage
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


def conv_transpose(x, weight, bias=None, stride=1, dilation=1, groups=1):
    """Without padding: each element adds a copy of its channel's filters to the result."""
    rank, filters = x.ndim - 2, weight.shape[1]
    stride, dilation = np.array(per_axis(stride, rank)), np.array(per_axis(dilation, rank))
    span = (np.array(weight.shape[2:]) - 1) * dilation + 1
    y = np.zeros((len(x), groups, filters, *((np.array(x.shape[2:]) - 1) * stride + span)))
    for sample, channel, *position in np.ndindex(x.shape):
        starts, group = position * stride, channel // (x.shape[1] // groups)
        window = (sample, group, slice(None), *map(slice, starts, starts + span, dilation))
        y[window] += x[(sample, channel, *position)] * weight[channel]
    y = y.reshape(len(x), groups * filters, *y.shape[3:])
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


def lp_norm(order):
    return lambda x, axes: np.nansum(np.abs(x) ** order, axes) ** (1 / order)


def group_norm(x, scale, bias, groups, epsilon=1e-5):
    standardized = standardize(x.reshape(len(x), groups, -1), 2, epsilon).reshape(x.shape)
    return (standardized.swapaxes(1, -1) * scale + bias).swapaxes(1, -1)


def local_mean_square(x, size):
    """Over `size` channels, of which the extra one of an even number comes after."""
    spans = [slice(max(0, c - (size - 1) // 2), c + size // 2 + 1) for c in range(x.shape[1])]
    return np.stack([(x[:, span] ** 2).sum(1) for span in spans], 1) / size


def roi_align(x, rois, bins, scale=1.0, samples=0, half_pixel=False):
    """For rows of (image, left, top, right, bottom)."""
    y = np.zeros((len(rois), x.shape[1], *bins))
    for number, (image, *box) in enumerate(rois):
        start, end = np.reshape(box, (2, 2))[:, ::-1].astype(float) * scale - half_pixel / 2
        step = (end - start if half_pixel else np.maximum(end - start, 1)) / bins
        counts = (samples, samples) if samples > 0 else np.ceil(step).astype(int)
        for channel, *cell in np.ndindex(y.shape[1:]):
            for sample in np.ndindex(*counts):
                point = start + (cell + (np.array(sample) + 0.5) / counts) * step
                if np.all((point >= -1) & (point <= x.shape[2:])):
                    (value,) = scipy.ndimage.map_coordinates(
                        x[int(image), channel], point[:, None], order=1, mode="nearest"
                    )
                    y[(number, channel, *cell)] += value / np.prod(counts)
    return y


def onnx_reference(name, outputs=1, /, **attributes):
    """One operator as the evaluator in the onnx package has it. None leaves an input out."""

    def evaluate(*inputs):
        names = ["" if x is None else f"in{k}" for k, x in enumerate(inputs)]
        node = onnx.helper.make_node(name, names, [f"out{k}" for k in range(outputs)], **attributes)
        opsets = {"": onnx.defs.onnx_opset_version()}
        feeds = {key: x for key, x in zip(names, inputs, strict=True) if key}
        return onnx.reference.ReferenceEvaluator(node, opsets=opsets).run(None, feeds)

    return evaluate
