"""SmolLM2, from the export to the text, as the guide shows."""

import subprocess
import sys

import pytest

import outboard as ob
from support import pretrained, servers

pytestmark = pytest.mark.timeout(1200)

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"


@pytest.fixture
def path(onnx_file):
    folder = pretrained.CACHE / "smollm2"
    if not folder.exists():
        (partial := folder.with_suffix(".partial")).mkdir(parents=True, exist_ok=True)
        script = servers.ROOT / "examples/export_decoder.py"
        subprocess.run([sys.executable, script, REPOSITORY, partial / "smollm2.onnx"], check=True)
        partial.rename(folder)
    return folder / "smollm2.onnx"


def test_greedy_tokens_equal_those_of_transformers(ws, path):
    import transformers

    module = transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype="float32")
    text = "The history of the bicycle is long, and it begins in Germany. " * 8 + "In 1817,"
    ids = transformers.AutoTokenizer.from_pretrained(REPOSITORY)(
        text, return_tensors="pt"
    ).input_ids
    expected = module.generate(ids, max_new_tokens=32, do_sample=False)[0, ids.shape[1] :].tolist()
    ours = ob.Decoder(ws.load_onnx(path)).generate(ids[0].tolist(), len(expected), temperature=0)
    assert list(ours) == expected


def test_the_example_answers_a_question(server, path):
    script = (servers.ROOT / "examples/generate_text.py").read_text()
    printed = servers.run_python(script, path, QUESTION, "--seed=0", env=server.environment)
    assert "Paris" in printed
