import json

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

from outboard.cli import main
from support.onnx_models import dense, dense_output, normal, parse, save

X = normal(3, 64, seed=9)


@pytest.fixture
def outboard(server, ws, tmp_path, monkeypatch):
    """Runs a command in the test's workspace, in a folder with x.npy and dense.onnx."""
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    save(dense(), tmp_path / "dense.onnx", external=True)

    def run(line, status=0, workspace=ws.name):
        environment = server.environment | {"OUTBOARD_WORKSPACE": workspace}
        result = CliRunner().invoke(main, line, env=environment, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in line else result.output

    return run


def test_tensors_are_put_listed_got_and_removed(outboard, ws):
    assert outboard("put x.npy") == "x\n"
    assert outboard("put x.npy --name copy --json") == {"blobs": ["copy"]}
    assert outboard("ls") == "copy  float32[3, 64]\nx     float32[3, 64]\n"
    assert outboard("ls c --json")["blobs"] == {"copy": {"dtype": "float32", "shape": [3, 64]}}
    outboard("get copy -o copy.npy")
    assert_array_equal(np.load("copy.npy"), X)
    outboard("get -o all.npz")
    assert sorted(np.load("all.npz")) == ["copy", "x"]
    assert "did you mean 'copy'" in outboard("rm x cop", status=1)
    outboard("rm x")
    assert list(ws.blobs()) == ["copy"]


def test_a_model_is_put_run_got_and_removed(outboard, ws):
    assert outboard("put dense.onnx --name net") == "net\n"
    y = outboard("run net --input x=x.npy --json")["y"]
    assert (y["dtype"], y["shape"]) == ("float32", [3, 32])
    assert_allclose(y["values"], dense_output(X), atol=1e-5)
    outboard("get net -o back.onnx")
    outboard("rm --model net")
    assert outboard("ls --json") == {"models": [], "blobs": {}}
    assert_allclose(ws.load_onnx("back.onnx")(X)["y"], dense_output(X), atol=1e-5)


def test_running_a_file_leaves_nothing_on_the_server(outboard, client, ws):
    before = client.workspaces()
    assert outboard("run dense.onnx -i x=x.npy -o y.npy") == "y: float32[3, 32]\n"
    assert_allclose(np.load("y.npy"), dense_output(X), atol=1e-5)
    assert "it takes (x: float32[batch, 64])" in outboard("run dense.onnx -i z=x.npy", status=1)
    assert (client.workspaces(), ws.blobs()) == (before, {})


def test_json_spells_out_what_is_not_a_number(outboard, tmp_path):
    save(parse("m (float[3] x) => (y) { y = Log(x) }"), tmp_path / "log.onnx")
    np.savez("inputs.npz", x=np.float32([1, 0, -1]))
    assert outboard("run log.onnx -i inputs.npz --json")["y"]["values"] == [0, "-inf", "nan"]


def test_workspaces_are_listed_and_removed_but_not_made_by_a_typo(outboard, client, ws):
    assert ws.name in outboard("ls --json", workspace=None)["workspaces"]
    assert "no workspace 'typo'" in outboard("ls -w typo", status=1)
    outboard("rm", status=2)
    outboard("rm --all", status=2, workspace=None)
    outboard("rm --all")
    assert not {"typo", ws.name} & set(client.workspaces())


def test_names_cannot_control_the_terminal(outboard, ws):
    ws.feed("\x1b[2J", 1)
    assert outboard("ls") == "'\\x1b[2J'  int64[]\n"
