"""Models on a server with users, quotas and a disk."""

import pytest
from numpy.testing import assert_allclose

import outboard as ob
from support.onnx_models import dense, dense_output, normal, parse, save
from support.servers import TeamServer

X = normal(3, 64, seed=9)


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    with TeamServer(tmp_path_factory.mktemp("data"), "--quota", "20MB") as server:
        yield server


def test_a_reader_can_run_and_export_a_model_but_not_change_it(team, tmp_path):
    path = save(dense(), tmp_path / "m.onnx")
    owned, bob = team.connect("ada").workspace("shared"), team.connect("bob")
    owned.load_onnx(path)
    owned.share("bob")
    ws = bob.workspace("ada/shared")
    assert_allclose(ws.load_onnx(path)(X)["y"], dense_output(X), atol=1e-5)
    ws.model("m").export(tmp_path / "copy.onnx")
    ws.export_blobs(tmp_path / "blobs.npz")
    for change in (
        lambda: ws.load_onnx(path, replace=True),
        lambda: ws.delete_model("m"),
        lambda: ws.feed_file(tmp_path / "blobs.npz"),
    ):
        with pytest.raises(ob.PermissionDeniedError):
            change()


def test_models_outlive_the_server(team, tmp_path):
    ws = team.connect("ada").workspace("kept")
    path = save(dense(), tmp_path / "m.onnx", external=True)
    ws.load_onnx(path)
    ws.load_onnx(save(parse("n (float[2] x) => (y) { y = Neg(x) }"), tmp_path / "n.onnx"))
    ws.save()
    ws.delete_model("n")
    ws.save()
    team.kill()
    team.start()
    assert ws.models() == ["m"]
    assert_allclose(ws.load_onnx(path)(X)["y"], dense_output(X), atol=1e-5)


def test_copies_of_a_weight_count_against_the_quota(team, tmp_path):
    copies = [f"w{number}" for number in range(30)]
    aliases = " ".join(f"{name} = Identity(w)" for name in copies)
    model = parse(f"m () => (y) {{ {aliases} y = Sum({', '.join(copies)}) }}", w=normal(250_000))
    model.producer_name = "pytorch"  # PyTorch's aliases stand for weights of their own.
    ws = team.connect("ada").workspace("full")
    with pytest.raises(ob.QuotaError):
        ws.load_onnx(save(model, tmp_path / "m.onnx"))
    assert (ws.models(), ws.blobs()) == ([], {})
