"""Exporting models as ONNX, and blobs as files of tensors."""

import numpy as np
import onnx
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal
from onnx.reference import ReferenceEvaluator

import outboard as ob
from support.onnx_models import normal

X = normal(3, 64, seed=9)
BLOBS = {"file": normal(2, 3), "a/b": np.arange(4), "flag": np.array(True), "none": normal(0, 2)}


@pytest.mark.parametrize("external_data", [False, True])
def test_an_export_has_the_weights_of_now(ws, dense_file, tmp_path, external_data):
    model = ws.load_onnx(dense_file)
    ws.feed("dense/w", normal(64, 32, seed=5) / 8)
    ws.feed("dense/b", normal(32, seed=6))
    (folder := tmp_path / "out").mkdir()
    model.export(path := folder / "tuned.onnx", external_data=external_data)
    assert len(list(folder.iterdir())) == 1 + external_data
    onnx.checker.check_model(path, full_check=True)
    (y,) = ReferenceEvaluator(onnx.load(path)).run(None, {"x": X})
    assert_allclose(model(X)["y"], y, atol=1e-5)
    assert_allclose(ws.load_onnx(path)(X)["y"], y, atol=1e-5)


def test_a_failed_export_leaves_the_old_file(ws, dense_file):
    model, folder = ws.load_onnx(dense_file), dense_file.parent
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(ob.InvalidArgumentError, match="cannot write"):
        model.export(folder / "missing" / "m.onnx")
    ws.feed("dense/b", normal(5))
    with pytest.raises(ob.ShapeError, match=r"'dense/b' has become float32\[5\]"):
        model.export(dense_file)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
def test_blobs_go_to_a_file_and_back(ws, tmp_path, suffix):
    path = tmp_path / f"blobs{suffix}"
    ws.feed("other", 0)
    for name, array in BLOBS.items():
        ws.feed(f"old/{name}", array)
    ws.export_blobs(path, prefix="old/")
    written = safetensors.numpy.load_file(path) if suffix == ".safetensors" else dict(np.load(path))
    assert sorted(ws.feed_file(path, prefix="new/")) == sorted(f"new/{name}" for name in BLOBS)
    for name, array in BLOBS.items():
        assert_array_equal(written[name], array, strict=True)
        assert_array_equal(ws.fetch(f"new/{name}"), array, strict=True)


def test_bfloat16_needs_safetensors(ws, tmp_path):
    ws.feed("h", X.astype(ob.bfloat16))
    with pytest.raises(ob.DtypeError, match="safetensors"):
        ws.export_blobs(tmp_path / "h.npy")
    ws.export_blobs(tmp_path / "h.safetensors")
    ws.feed_file(tmp_path / "h.safetensors", prefix="new ")
    assert_array_equal(ws.fetch("new h"), X.astype(ob.bfloat16), strict=True)


@pytest.mark.parametrize("array", [X.T, X.astype(">f8"), np.array(3), X[:0]])
def test_a_npy_file_is_named_by_its_stem(ws, tmp_path, array):
    np.save(tmp_path / "x.npy", array)
    assert ws.feed_file(tmp_path / "x.npy") == ["x"]
    ws.export_blobs(tmp_path / "y.npy", ["x"])
    assert_array_equal(np.load(tmp_path / "y.npy"), array)


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("x.npy", lambda path: np.save(path, np.array([{}])), "objects"),
        ("x.npz", lambda path: np.savez(path, a=X, b=np.array([{}])), "allow_pickle=False"),
        ("x.npz", lambda path: np.savez(path, a=X, b=np.array(["text"])), "'b' in .*not supported"),
        ("x.npz", lambda path: path.write_text("text"), "cannot read"),
        ("x.npy", lambda path: path.touch(), "cannot read"),
        ("x.safetensors", lambda path: path.write_text("text"), "cannot read"),
        ("x.safetensors", lambda path: None, "No such file"),
        ("x.pt", lambda path: path.touch(), "must end in"),
    ],
)
def test_a_bad_file_feeds_nothing(ws, tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(ob.InvalidArgumentError, match=message):
        ws.feed_file(tmp_path / name)
    assert ws.blobs() == {}


def test_a_missing_blob_writes_nothing(ws, tmp_path):
    with pytest.raises(ob.BlobNotFoundError):
        ws.export_blobs(tmp_path / "x.safetensors", ["x"])
    assert list(tmp_path.iterdir()) == []
