"""Spectra. The last axis of a signal holds a real part, and perhaps an imaginary one."""

import math

import numpy as np

from outboard_kernels.dtypes import FLOAT32, FLOAT64
from outboard_protocol.errors import InvalidArgumentError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import fourier
from outboard_server.compiler.operators.arguments import (
    read_int,
    require_rank,
    require_shape,
    scalar,
)
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value


def _read_positive(x: Value, what: str) -> int:
    if (number := read_int(x, what)) < 1:
        raise InvalidArgumentError(f"{what} must be positive, not {number}")
    return number


def _complex(x: Value, axis: int) -> fourier.Complex:
    """Return the real and imaginary parts of a signal in float64, with `axis` moved last."""
    if x.shape[-1:] not in ((1,), (2,)) or p.axis_of(x, axis) == x.ndim - 1:
        raise ShapeError(f"needs a last axis of extent 1 or 2 after axis {axis}, and got {x}")
    both = p.pad(p.moveaxis(x.astype(FLOAT64), axis, -2), [(0, 2 - x.shape[-1])])
    return fourier.Complex(*(p.squeeze(part, -1) for part in p.split(both, [1, 1], -1)))


def _spectrum(signal: fourier.Complex, onesided: bool) -> Value:
    spectrum = fourier.transform(signal)
    if onesided:
        spectrum = spectrum.resized(signal.real.shape[-1] // 2 + 1)
    return p.stack([spectrum.real, spectrum.imaginary], -1)


@operator("onnx", "DFT")
def dft(
    x: Value,
    dft_length: Value | None = None,
    axis: Value | None = None,
    *,
    inverse: bool = False,
    onesided: bool = False,
) -> Value:
    """The discrete Fourier transform along an axis, cut or padded to `dft_length`.

    With `onesided`, the signal is real and only the first half of its spectrum is kept.
    """
    along = -2 if axis is None else read_int(axis, "the axis")
    return dft_along(x, dft_length, axis=along, inverse=inverse, onesided=onesided)


@operator("onnx", "DFT@19")
def dft_along(
    x: Value,
    dft_length: Value | None = None,
    *,
    axis: int = 1,
    inverse: bool = False,
    onesided: bool = False,
) -> Value:
    """DFT, with the axis as an attribute."""
    signal = _complex(x, axis)
    if dft_length is not None:
        length = _read_positive(dft_length, "dft_length")
    elif (length := 2 * x.shape[axis] - 2 if inverse and onesided else x.shape[axis]) < 1:
        raise ShapeError(f"axis {axis} of {x} is too short to transform")

    if not inverse:
        y = _spectrum(signal.resized(length), onesided)
    elif onesided:
        y = p.stack([fourier.real_inverse_transform(signal, length)], -1)
    else:
        restored = fourier.inverse_transform(signal.resized(length))
        y = p.stack([restored.real, restored.imaginary], -1)
    return p.moveaxis(y, -2, axis).astype(p.floating(x).dtype)


@operator("onnx", "STFT")
def stft(
    signal: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: bool = True,
) -> Value:
    """The spectra of windowed frames, from (batch, time, 1 or 2) to (batch, frames, bins, 2).

    A real signal may also be (batch, time), as PyTorch exports it.
    """
    if signal.ndim == 2:
        signal = p.expand_dims(signal, -1)
    require_rank(signal, 3)
    step = _read_positive(frame_step, "frame_step")
    if frame_length is not None:
        length = _read_positive(frame_length, "frame_length")
    else:
        length = signal.shape[1] if window is None else window.size
    if not 1 <= length <= signal.shape[1]:
        raise ShapeError(f"a frame of {length} samples does not fit in {signal}")
    frames = _complex(signal, 1).map(
        lambda part: p.moveaxis(p.windows(part, (length,), (step,), (1,)), 0, -1)
    )
    if window is not None:
        require_shape(window, (length,), "the window")
        frames = frames.map(lambda part: part * window)
    return _spectrum(frames, onesided).astype(p.floating(signal).dtype)


@operator("onnx", "MelWeightMatrix")
def mel_weight_matrix(
    num_mel_bins: Value,
    dft_length: Value,
    sample_rate: Value,
    lower_edge_hertz: Value,
    upper_edge_hertz: Value,
    *,
    output_datatype: np.dtype = FLOAT32,
) -> Value:
    """A column for each of some triangular filters, which are spaced evenly on the mel scale."""
    bands = _read_positive(num_mel_bins, "num_mel_bins")
    length = _read_positive(dft_length, "dft_length")
    rate = scalar(sample_rate, "sample_rate").astype(FLOAT64)
    low = scalar(lower_edge_hertz, "lower_edge_hertz").astype(FLOAT64)
    high = scalar(upper_edge_hertz, "upper_edge_hertz").astype(FLOAT64)
    is_ordered = (low >= 0) & (low <= high) & (rate > 0) & (high < math.inf)
    low = p.guard(low, is_ordered, "needs edges with 0 <= lower <= upper, and a positive rate")

    # A mel is proportional to log(1 + hertz / 700), and the factor does not affect even spacing.
    first, last = p.log1p(low / 700), p.log1p(high / 700)
    hertz = 700 * p.expm1(first + (last - first) * p.iota(bands + 2, FLOAT64) / (bands + 2))
    corners = p.floor((length + 1.0) * hertz / rate)
    left, peak, right = (p.slice_along(corners, 0, k, k + bands) for k in range(3))
    offset = p.expand_dims(p.iota(length // 2 + 1, FLOAT64), 1) - peak
    reach = p.maximum(p.where(offset < 0, peak - left, right - peak), 1)
    return p.relu(1 - abs(offset) / reach).astype(output_datatype)
