"""Kokoro, as it is published.

Halfway through, it takes the phases of a spectrum in which many parts hold only rounding errors.
So even ONNX Runtime gives another waveform with its optimizations off, and the two halves are
compared apart.
"""

import numpy as np
import onnx
import pytest

from support import servers
from support.onnx_models import normal, save
from support.pretrained import in_onnx_runtime

pytestmark = pytest.mark.timeout(1200)

# The phonemes of "hello world". The style stands in for a voice, and gives a usual loudness.
INPUTS = {
    "input_ids": np.array([[0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 4, 0]]),
    "style": 0.2 * normal(1, 256, seed=6),
    "speed": np.float32([1.5]),
}
SPECTRUM = "/decoder/decoder/generator/STFT_output_0"
PHASES = "/decoder/decoder/generator/Where_1_output_0"


@pytest.fixture
def kokoro():
    servers.need_module("onnxruntime")
    hub = servers.need_module("huggingface_hub")
    return hub.hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")


def relative_error(ours, theirs):
    assert ours.shape == theirs.shape
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def loudness(waveform):
    """Of each 25 ms."""
    return waveform.reshape(-1, 600).std(1)


def test_kokoro_speaks_with_the_rhythm_of_onnx_runtime(ws, kokoro):
    ours, theirs = ws.load_onnx(kokoro)(**INPUTS), in_onnx_runtime(kokoro)(**INPUTS)
    assert np.corrcoef(loudness(ours["waveform"]), loudness(theirs["waveform"]))[0, 1] > 0.9


def test_kokoro_agrees_with_onnx_runtime_before_and_after_the_phases(ws, kokoro, tmp_path):
    proto, path = onnx.load(kokoro), tmp_path / "kokoro.onnx"
    proto.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, [SPECTRUM, PHASES]))
    theirs = in_onnx_runtime(save(proto, path))(**INPUTS)

    (maker,) = (node for node in proto.graph.node if PHASES in node.output)
    proto.graph.node.remove(maker)
    proto.graph.input.append(
        onnx.helper.make_tensor_value_info(PHASES, onnx.TensorProto.FLOAT, None)
    )
    ours = ws.load_onnx(save(proto, path))(**INPUTS, **{PHASES: theirs[PHASES]})
    path.unlink()  # pytest would keep it
    assert relative_error(ours[SPECTRUM], theirs[SPECTRUM]) < 5e-3
    assert relative_error(ours["waveform"], theirs["waveform"]) < 5e-3
