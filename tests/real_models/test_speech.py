"""Kokoro, as it is published.

Halfway through, it takes the phases of a spectrum in which many parts hold only rounding errors.
So even ONNX Runtime gives another waveform with its optimizations off, and the two halves are
compared apart. The quantised file also magnifies any one activation that is rounded the other way,
so it is given the integers of ONNX Runtime too.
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


def published(name):
    servers.need_module("onnxruntime")
    hub = servers.need_module("huggingface_hub")
    return hub.hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", f"onnx/{name}.onnx")


def relative_error(ours, theirs):
    assert ours.shape == theirs.shape
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def loudness(waveform):
    """Of each 25 ms."""
    return waveform.reshape(-1, 600).std(1)


@pytest.mark.parametrize(("name", "correlation"), [("model", 0.9), ("model_quantized", 0.8)])
def test_kokoro_speaks_with_the_rhythm_of_onnx_runtime(ws, name, correlation):
    path = published(name)
    ours, theirs = (f(**INPUTS)["waveform"] for f in (ws.load_onnx(path), in_onnx_runtime(path)))
    assert np.corrcoef(loudness(ours), loudness(theirs))[0, 1] > correlation


@pytest.mark.parametrize("name", ["model", "model_quantized"])
def test_kokoro_agrees_with_onnx_runtime_before_and_after_the_phases(ws, name, tmp_path):
    proto, path = onnx.load(published(name)), tmp_path / "kokoro.onnx"
    nodes = proto.graph.node
    shared = [PHASES, *(n.output[0] for n in nodes if n.op_type == "DynamicQuantizeLinear")]
    proto.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, [SPECTRUM, *shared]))
    theirs = in_onnx_runtime(save(proto, path))(**INPUTS)

    for node in nodes:
        if node.output[0] in shared:
            node.output[0] += " unused"
    for given in shared:
        dtype = onnx.helper.np_dtype_to_tensor_dtype(theirs[given].dtype)
        proto.graph.input.append(onnx.helper.make_tensor_value_info(given, dtype, None))
    ours = ws.load_onnx(save(proto, path))(**INPUTS, **{given: theirs[given] for given in shared})
    path.unlink()  # pytest would keep it
    assert relative_error(ours[SPECTRUM], theirs[SPECTRUM]) < 5e-3
    assert relative_error(ours["waveform"], theirs["waveform"]) < 5e-3
