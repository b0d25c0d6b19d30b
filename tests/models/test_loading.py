"""Files on their way to the server: names, external data, and what is refused."""

import pickle
import threading
import zipfile

import numpy as np
import onnx
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

import outboard as ob
from support import servers
from support.onnx_models import dense, dense_output, normal, parse, save

X = normal(3, 64, seed=9)
WHOLE = dense().SerializeToString()


def assert_refused(ws, path, message):
    with pytest.raises(ob.InvalidArgumentError, match=message):
        ws.load_onnx(path)
    assert (ws.models(), ws.blobs()) == ([], {})


def pointing_at(folder, **entries):
    """Return a model whose weight `w` has its data in an external file."""
    model = dense()
    weight = model.graph.initializer[0]
    weight.ClearField("raw_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in entries.items():
        weight.external_data.add(key=key, value=str(value))
    folder.mkdir(exist_ok=True)
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


def test_weights_become_blobs_under_the_name_of_the_file(ws, dense_file):
    model = ws.load_onnx(dense_file)
    assert ws.models() == ["dense"]
    assert sorted(model.parameters) == list(ws.blobs()) == ["dense/b", "dense/w"]
    assert_allclose(model(x=X)["y"], dense_output(X), atol=1e-5)


def test_another_client_opens_it_by_name(ws, server, dense_file):
    ws.load_onnx(dense_file, "shared")
    with ob.connect(server.address, server.token) as other:
        model = other.workspace(ws.name).model("shared")
        assert_allclose(model(X)["y"], dense_output(X), atol=1e-5)
    with pytest.raises(ob.NotFoundError, match="no model 'shard'; did you mean 'shared'"):
        ws.model("shard")


def test_two_models_share_a_workspace_and_go_separately(ws, tmp_path):
    first, second = (ws.load_onnx(save(dense(n), tmp_path / f"{n}.onnx")) for n in (1, 2))
    assert_allclose(first(X)["y"], dense_output(X, 1), atol=1e-5)
    ws.delete_model("1")
    assert (ws.models(), list(ws.blobs())) == (["2"], ["2/b", "2/w"])
    assert_allclose(second(X)["y"], dense_output(X, 2), atol=1e-5)


def test_loading_the_same_file_again_keeps_what_was_learned(ws, dense_file):
    ws.load_onnx(dense_file)
    ws.feed("dense/b", np.ones(32, np.float32))
    ws.load_onnx(dense_file)
    assert_array_equal(ws.fetch("dense/b"), 1)
    ws.load_onnx(dense_file, replace=True)
    assert_array_equal(ws.fetch("dense/b"), normal(32, seed=1))


@pytest.mark.parametrize("external", [False, True])
def test_other_weights_under_the_same_name_are_refused(ws, tmp_path, external):
    ws.load_onnx(save(dense(1), tmp_path / "m.onnx", external=external))
    with pytest.raises(ob.InvalidArgumentError, match=r"from another file.*replace=True"):
        ws.load_onnx(save(dense(2), tmp_path / "m.onnx", external=external))
    assert_allclose(ws.model("m")(X)["y"], dense_output(X, 1), atol=1e-5)


def test_of_two_different_loads_at_once_one_wins(ws, tmp_path):
    loaded, paths = [], [save(dense(n), tmp_path / f"{n}.onnx") for n in range(4)]

    def load(seed):
        try:
            ws.load_onnx(paths[seed], "m")
        except ob.InvalidArgumentError:
            return
        loaded.append(seed)

    threads = [threading.Thread(target=load, args=[seed]) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    (winner,) = loaded
    assert_allclose(ws.model("m")(X)["y"], dense_output(X, winner), atol=1e-5)


def test_blobs_in_the_way_are_not_overwritten(ws, dense_file):
    ws.feed("dense/b", 7)
    with pytest.raises(ob.InvalidArgumentError, match="blobs that the model would overwrite"):
        ws.load_onnx(dense_file)
    assert (ws.models(), ws.fetch("dense/b")) == ([], 7)


def test_replacing_removes_the_old_blobs_unless_it_fails(ws, load):
    load(dense())
    with pytest.raises(ob.GraphError):
        load("m (float[2] x) => (float[2] y) { y = Nonsense(x) }")
    assert list(ws.blobs()) == ["m/b", "m/w"]
    load("m (float[2] x) => (float[2] y) { y = Add(x, other) }", other=normal(2))
    assert list(ws.blobs()) == ["m/other"]


@pytest.mark.parametrize("name", ["", "a/b", 3])
def test_bad_names(ws, dense_file, name):
    with pytest.raises(ob.InvalidArgumentError, match="name"):
        ws.load_onnx(dense_file, name)


def write_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", "")


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "cannot read .*No such file"),
        (lambda path: path.mkdir(), "cannot read .*directory"),
        (lambda path: path.touch(), "it is empty"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (write_zip, "PyTorch checkpoint"),
        (lambda path: path.write_bytes(pickle.dumps({})), "PyTorch checkpoint"),
        (lambda path: safetensors.numpy.save_file({"w": X}, path), "safetensors"),
        (lambda path: path.write_bytes(WHOLE[:5000]), "truncated"),
        (lambda path: path.write_bytes(WHOLE.replace(b"Tanh", b"T\xffnh")), "UTF-8"),
    ],
)
def test_files_that_are_no_models(ws, tmp_path, write, message):
    write(tmp_path / "m.onnx")
    assert_refused(ws, tmp_path / "m.onnx", message)


def test_a_weight_with_too_little_data(ws, tmp_path):
    model = dense()
    model.graph.initializer[0].dims[0] = 2**40
    assert_refused(ws, save(model, tmp_path / "m.onnx"), "'w' does not fill")


def test_missing_and_short_data_files(ws, tmp_path):
    path = pointing_at(tmp_path, location="weights", offset=8)
    assert_refused(ws, path, "cannot read the data file 'weights'")
    (tmp_path / "weights").write_bytes(bytes(64 * 32 * 4))
    assert_refused(ws, path, "too short: it has 8,192 bytes, and the model needs 8,200")


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({}, "names no file"),
        ({"location": "w", "offset": -1}, "offset '-1'"),
        ({"location": "w", "length": 4}, "takes 8,192 bytes"),
        ({"location": "."}, "is not a file"),
    ],
)
def test_bad_references_to_data(ws, tmp_path, entries, message):
    assert_refused(ws, pointing_at(tmp_path, **entries), message)


@pytest.mark.parametrize("location", ["../private", "{root}/private", "link", "up/private"])
def test_data_cannot_be_outside_the_folder(ws, tmp_path, location):
    (tmp_path / "private").write_bytes(bytes(10_000))
    path = pointing_at(tmp_path / "model", location=location.format(root=tmp_path))
    (tmp_path / "model/link").symlink_to(tmp_path / "private")
    (tmp_path / "model/up").symlink_to(tmp_path)
    assert_refused(ws, path, "outside the model's folder")


def test_a_download_cache_of_links_loads(ws, tmp_path):
    snapshot = tmp_path / "snapshots/main"
    save(dense(), snapshot / "m.onnx", external=True)
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(sorted(snapshot.iterdir())):
        file.rename(tmp_path / f"blobs/{number}")
        file.symlink_to(f"../../blobs/{number}")
    assert_allclose(ws.load_onnx(snapshot / "m.onnx")(X)["y"], dense_output(X), atol=1e-5)


def test_unsupported_operators_are_refused_before_the_data_is_looked_for(ws, tmp_path):
    model = parse("m (float[2] x) => (float[2] y) { y = Nonsense(x, w) }", w=normal(2))
    path = save(model, tmp_path / "m.onnx", external=True)
    (tmp_path / "m.onnx.data").unlink()
    assert_refused(ws, path, "not supported: Nonsense")


def test_external_constants_and_attributes(ws, tmp_path):
    model = parse(
        """m (float[2] x) => (float[2, 2] y) {
            filled = ConstantOfShape<value = float[1] {3}>(shape)
            y = Mul(filled, x)
        }""",
        shape=[2, 2],
    )
    model.graph.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(np.float32([3]), "v"))
    loaded = ws.load_onnx(save(model, tmp_path / "m.onnx", external=True))
    assert loaded.blobs == []
    assert_array_equal(loaded([1, 2])["y"], [[3, 6], [3, 6]])


def test_the_client_needs_no_onnx(server, ws, dense_file):
    code = f"""if True:
        import sys
        sys.modules["onnx"] = None
        import outboard as ob
        model = ob.connect().workspace({ws.name!r}).load_onnx({str(dense_file)!r})
        print(model([[0.0] * 64])["y"].shape)"""
    assert servers.run_python(code, env=server.environment) == "(1, 32)\n"
