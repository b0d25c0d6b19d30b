"""Other people's clients, unchanged: Triton's for Python, and gRPC's for Node.js."""

import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest

from outboard_protocol.wire import bfloat16
from support import pretrained, servers
from support.onnx_models import dense, normal, parse, save

pytestmark = pytest.mark.timeout(1200)

TRITON = servers.ROOT / ".venv/triton/bin/python"
CALLER = Path(__file__).with_name("triton_caller.py")
GUIDE = (servers.ROOT / "docs/guides/serve-a-model.md").read_text()
NODE_EXAMPLE = servers.ROOT / "examples/node"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_as_onnx_runtime(team, served, path, requests, folder):
    name = served.load_onnx(path, folder.name).name
    for number, inputs in enumerate(requests):
        np.savez(folder / f"{number}.npz", **inputs)
    run(TRITON, CALLER, f"ada/served/{name}", folder, env=team.environment("shop"))
    reference = pretrained.in_onnx_runtime(path)
    for number, inputs in enumerate(requests):
        ours = dict(np.load(folder / f"{number}.npz"))
        pretrained.assert_same_outputs(ours, reference(**inputs))


def test_health_metadata_and_errors(team, served, tmp_path):
    served.load_onnx(save(dense(), tmp_path / "dense.onnx"))
    for dtype in map(np.dtype, (np.float16, bfloat16, np.int8)):
        served.function(lambda x: -x).save(dtype.name, np.zeros(1, dtype))
    run(TRITON, CALLER, "check", env=team.environment("shop"))


@pytest.mark.parametrize(("name", "size"), [("minilm", (2, 9)), ("resnet", (1, 224))])
def test_real_models_answer_32_callers_as_onnx_runtime_does(team, served, tmp_path, name, size):
    rng, model = np.random.default_rng(0), pretrained.MODELS[name]
    sizes = [size] * 30 + list(model.sizes)
    # Shuffling the last axis makes each request another one.
    requests = [
        {key: rng.permutation(x, axis=-1) for key, x in model.make_inputs(*each).items()}
        for each in sizes
    ]
    assert_as_onnx_runtime(team, served, pretrained.onnx_file(name), requests, tmp_path)


def test_a_model_that_mixes_its_rows_answers_each_of_32_callers_alone(team, served, tmp_path):
    text = """m (float[n, 64] x) => (float[n, 64] y, float[1, 64] total) {
        axes = Constant <value_ints = [0]> ()
        mean = ReduceMean(x, axes)
        centred = Sub(x, mean)
        keys = Transpose(x)
        scores = MatMul(centred, keys)
        shares = Softmax <axis = 0> (scores)
        mixed = MatMul(shares, x)
        y = MatMul(mixed, w)
        total = ReduceSum(y, axes)
    }"""
    path = save(parse(text, w=normal(64, 64) / 8), tmp_path / "m.onnx")
    requests = [{"x": normal(2 + seed % 3, 64, seed=seed) / 2} for seed in range(320)]
    assert_as_onnx_runtime(team, served, path, requests, tmp_path)


def test_the_guide_works_over_tls_with_an_applications_token(tmp_path):
    blocks = re.findall(r"^```py(?:thon)?\n(.*?)^```", GUIDE, re.S | re.M)
    (in_triton,) = (block for block in blocks if "tritonclient" in block)
    (command,) = re.findall(r"^node .*", GUIDE, re.M)
    with servers.TeamServer(tmp_path / "data", "--tls") as team:
        team.token("shop", is_application=True)
        trust = {"OUTBOARD_TRUST": str(team.data / "tls/certificate.pem")}
        by_ada = "\n".join(block for block in blocks if block != in_triton)
        servers.run_python(by_ada, env=team.environment("ada") | trust, cwd=tmp_path)

        shop = team.environment("shop") | trust
        printed = run(TRITON, "-c", in_triton, env=shop)
        assert printed.splitlines() == re.findall(r"# prints: (.*)", in_triton)

        shop["NODE_PATH"] = str(servers.ROOT / ".venv/node/node_modules")
        *labels, version = run(*shlex.split(command), env=shop, cwd=NODE_EXAMPLE).splitlines()
        assert "\n".join(["```text", *labels, version.rstrip("0123456789")]) in GUIDE
        assert version[-1].isdigit()
        bare = subprocess.run(command.split()[:2], env=shop, cwd=NODE_EXAMPLE, capture_output=True)
        assert (bare.returncode, bare.stderr[:7]) == (1, b"usage: ")
    source = (NODE_EXAMPLE / "classify.js").read_text()
    quoted = re.search(r"^```js\n(.*?)^```", GUIDE, re.S | re.M)[1]
    assert all(line in source for line in quoted.splitlines())
