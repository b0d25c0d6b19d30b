from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import outboard as ob
from support import ort
from support.table import Refusal, Sample, T, node, operator


def spectrum(transform, **arguments):
    def reference(x, *_):
        y = transform(x @ [1, 1j] if x.shape[-1] == 2 else x[..., 0], **arguments)
        return np.stack([y.real, y.imag], -1) if np.iscomplexobj(y) else y[..., None]

    return reference


DFT = node("DFT")
operator(
    "onnx.DFT",
    Sample(DFT, spectrum(np.fft.fft, n=70, axis=0), T(66, 2, 2), np.int64(70), np.int64(0)),
    Sample(DFT, spectrum(np.fft.fft), T(2, 2 * 67, 1)),  # 67 is prime
    # No memory holds the square of this prime.
    Sample(DFT, spectrum(np.fft.fft), T(100_003, 2), gradient=False),
    Sample(node("DFT", inverse=1), spectrum(np.fft.ifft, n=4), T(2, 5, 2), np.int64(4)),
    Sample(node("DFT", inverse=1, onesided=1), spectrum(np.fft.irfft), T(2, 4, 2)),
    Sample(node("DFT", inverse=1, onesided=1), spectrum(np.fft.irfft, n=5), T(4, 2), np.int64(5)),
    Refusal(ob.ShapeError, "extent 1 or 2", DFT, T(4, 3)),
    Refusal(ob.ShapeError, "after axis -1", DFT, T(4, 2), None, np.int64(-1)),
    Refusal(ob.ShapeError, "too short", DFT, T(0, 2)),
    Refusal(ob.InvalidArgumentError, "dft_length must be positive", DFT, T(4, 2), np.int64(0)),
)
operator(
    "onnx.DFT@19", Sample(node("DFT@19", onesided=1), spectrum(np.fft.rfft, axis=1), T(2, 5, 3, 1))
)


def framed(transform, x, step, window, *_):
    frames = sliding_window_view(x, 4, axis=1)[:, ::step] * (1 if window is None else window)
    return spectrum(transform)(frames.swapaxes(2, 3))


STFT, STEP = node("STFT"), np.int64(3)
operator(
    "onnx.STFT",
    Sample(STFT, partial(framed, np.fft.rfft), T(2, 11, 1), STEP, T(4)),
    Sample(node("STFT", onesided=0), partial(framed, np.fft.fft), T(1, 8, 2), STEP, None, STEP + 1),
    Refusal(ob.ShapeError, "4 samples does not fit", STFT, T(1, 3, 1), STEP, T(4)),
    Refusal(ob.ShapeError, "the window must have", STFT, T(1, 9, 1), STEP, T(4), STEP),
)

BANDS = np.int32(12), np.int32(64), np.int32(16000)
operator(
    "onnx.MelWeightMatrix",
    ort.agreement("MelWeightMatrix", *BANDS, np.float32(20), np.float32(7600)),
    Refusal(ob.InvalidArgumentError, "lower <= upper", node("MelWeightMatrix"), *BANDS, 9.0, 8.0),
)
