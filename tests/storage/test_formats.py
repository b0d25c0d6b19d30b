"""What any release has written must open, whole. Never change a sample to make these pass."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import outboard as ob
from outboard_server.state.storage.manifests import VERSION
from support import onnx_models
from support.servers import TeamServer

DTYPES = ["bool", "bfloat16", "float16", "float32", "float64"]
DTYPES += [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]


@pytest.fixture(scope="module", params=range(1, VERSION + 1))
def version(request):
    return request.param


@pytest.fixture(scope="module")
def ada(version, tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    shutil.copytree(Path(__file__).parent / f"formats/{version}", data / "workspaces")
    server = TeamServer(data)
    server.token("ada")  # before the start, which ends the jobs of users who are gone
    with server:
        yield server.connect("ada")


def test_a_snapshot_and_its_checkpoint_open_whole(ada):
    ws = ada.workspace("sample")
    next_draw, x = ws.fetch("next draw"), np.linspace(-1, 1, 128, dtype=np.float32).reshape(2, 64)
    assert ws.grants() == {"bo": "read"}
    for _ in range(2):
        for dtype in DTYPES:
            expected = np.arange(6).reshape(2, 3).astype(dtype)
            np.testing.assert_array_equal(ws.fetch(dtype), expected, strict=True)
        assert (ws.fetch("__metadata__"), ws.fetch("empty/é").shape) == (1.5, (0, 2))
        np.testing.assert_array_equal(ws.load_function("draw")(np.float32(2)), next_draw)
        y = ws.model("dense")(x=x)["y"]
        np.testing.assert_allclose(y, onnx_models.dense_output(x), atol=1e-5)
        ws.restore("early")
    assert "next draw" not in ws


def test_a_model_can_still_be_exported(ada, tmp_path):
    ws = ada.workspace("sample")
    ws.model("dense").export(tmp_path / "again.onnx")
    x = np.ones((1, 64), np.float32)
    y = ada.workspace("again").load_onnx(tmp_path / "again.onnx")(x=x)["y"]
    np.testing.assert_allclose(y, onnx_models.dense_output(x), atol=1e-5)


@pytest.mark.parametrize("version", [1], indirect=True, scope="module")
def test_a_model_stored_without_training_modes_says_how_to_get_them(ada):
    model, x = ada.workspace("sample").model("dense"), np.ones((1, 64), np.float32)
    np.testing.assert_array_equal(model(x, training=False)["y"], model(x)["y"])
    with pytest.raises(ob.InvalidArgumentError, match="load that with replace=True"):
        model(x, training=True)


@pytest.mark.parametrize("version", range(2, VERSION + 1), indirect=True, scope="module")
def test_training_goes_on_with_the_same_losses(ada):
    ws = ada.workspace("training")
    expected, model = ws.fetch("next losses"), ws.model("norm")
    np.testing.assert_allclose([ws.load_function("step")() for _ in expected], expected, 1e-5)
    mean = (1 - 0.9**9) * ws.fetch("x").mean(0)
    np.testing.assert_allclose(ws.fetch("norm/mean"), mean, 1e-5)
    assert ob.optim.Adam(ws, [*model.parameters, "shift"], lr=0.1, accumulate=2).steps == 4


def test_a_finished_job_has_its_results_and_an_unfinished_one_goes_on(ada):
    ws = ada.workspace("jobs")
    finished, endless = ws.jobs()
    assert finished.results() == [1, 2, 3]
    assert finished.history(since=1) == [(2, None, 2, None), (3, None, 3, None)]
    assert (finished.name, finished.arguments, finished.best) == (finished.id, {}, None)
    before = endless.steps_done
    while endless.steps_done == before:
        assert endless.status == "running"
    endless.cancel()
    assert ws.fetch("count") == 3 + endless.steps_done
