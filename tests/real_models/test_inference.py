import re

import pytest

from support import servers
from support.pretrained import MODELS, assert_same_outputs, in_onnx_runtime

pytestmark = pytest.mark.timeout(1200)


@pytest.mark.parametrize("name", MODELS)
def test_outputs_agree_with_onnx_runtime_at_two_shapes(ws, onnx_file, name):
    path = onnx_file(name)
    ours, theirs = ws.load_onnx(path), in_onnx_runtime(path)
    for size in MODELS[name].sizes:
        inputs = MODELS[name].make_inputs(*size)
        assert_same_outputs(ours(**inputs), theirs(**inputs))


def test_the_minilm_example_finds_the_related_sentence(server, onnx_file):
    onnx_file("minilm")
    script = (servers.ROOT / "examples/embed_sentences.py").read_text()
    ranking = re.findall(
        r"^ *(-?[\d.]+)  (.*)", servers.run_python(script, env=server.environment), re.M
    )
    assert "graphics card" in ranking[0][1]
    assert float(ranking[0][0]) > float(ranking[1][0]) + 0.1
