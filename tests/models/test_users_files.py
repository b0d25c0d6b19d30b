"""Files of tensors as users save and name them."""

import gzip
import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from click.testing import CliRunner
from numpy.testing import assert_array_equal

import outboard as ob
from outboard.caffe2 import caffe2_pb2, utils
from outboard.cli import main
from support import servers
from support.onnx_models import dense, parse, save

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%b\nsize 12\n" % (b"a" * 64)


@pytest.fixture(scope="module")
def server():
    """The client reads the files, so one device is enough."""
    with servers.running() as started:
        yield started


@pytest.fixture(scope="module")
def client(server):
    with ob.connect(server.address, server.token) as connected:
        yield connected


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


@pytest.fixture
def run(server):
    """Run a model that returns its inputs, and return the first one's values or the error."""

    def run(*inputs, ports="float[2] x", status=0):
        save(parse(f"m ({ports}) => (y) {{ y = Identity(x) }}"), Path.home() / "m.onnx")
        words = ["run", "~/m.onnx", "--json", *(f"--input={each}" for each in inputs)]
        result = CliRunner().invoke(main, words, env=server.environment, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.stderr if status else json.loads(result.stdout)["y"]["values"]

    return run


def test_a_path_may_have_a_tilde_or_an_equals_sign(run, home):
    for folder in ("lr=0.1", "0.1"):
        Path(folder).mkdir()
    np.save(home / "a.npy", np.float32([1, 2]))
    np.savez("lr=0.1/in.npz", x=np.float32([3, 4]))
    assert run("x=~/a.npy") == run("~/a.npy") == [1, 2]
    assert run("lr=0.1/in.npz") == run("x=lr=0.1/in.npz") == [3, 4]
    assert "no file x=b.npy or b.npy" in run("x=b.npy", status=1)
    np.savez("0.1/in.npz", x=np.float32([5, 6]))
    assert "could mean" in run("lr=0.1/in.npz", status=2)
    assert run("./lr=0.1/in.npz") == [3, 4]


def test_an_array_without_a_name_goes_to_the_only_input(run):
    np.save("cat.npy", np.float32([1, 2]))
    np.savez("plain.npz", np.float32([1, 2]))
    np.savez("labels.npz", labels=np.float32([1, 2]))
    assert run("cat.npy") == run("plain.npz") == [1, 2]
    assert "no input 'labels'" in run("labels.npz", status=1)
    assert "no input 'cat'" in run("cat.npy", ports="float[2] x, float[2] z", status=1)
    assert "given twice" in run("cat.npy", "plain.npz", status=2)


@pytest.mark.parametrize(
    ("saved", "port", "expected"),
    [
        (np.array([0.1, -np.inf]), "float", [float(np.float32(0.1)), "-inf"]),
        (np.array([1, 2], ">f4"), "float", [1, 2]),
        (np.array([0.5, 2]), "bfloat16", [0.5, 2]),
        (np.array([1, 2]), "float", [1, 2]),
        (np.array([1, 2], np.int32), "int64", [1, 2]),
        (np.array([101.0, 102.0]), "int64", [101, 102]),
        (np.array([1, 0]), "bool", [True, False]),
        (np.array([1, 1e300]), "float", "cannot hold the value 1e+300"),
        (np.array([1, 2**24 + 1]), "float", "cannot hold the value 16777217"),
        (np.array([1, 2.5]), "int64", "cannot hold the value 2.5"),
        (np.array([1, 2**31]), "int32", "cannot hold the value 2147483648"),
        (np.array([1, 255], np.uint8), "float", "got uint8[2]"),
    ],
)
def test_an_input_takes_the_models_dtype_if_its_values_fit(run, saved, port, expected):
    np.save("x.npy", saved)
    if isinstance(expected, str):
        assert expected in run("x.npy", ports=f"{port}[2] x", status=1)
    else:
        assert run("x.npy", ports=f"{port}[2] x") == expected


def written(write, *arguments, **named):
    write(file := io.BytesIO(), *arguments, **named)
    return file.getvalue()


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def of_dtype(code):
    header = json.dumps({"w": {"dtype": code, "shape": [2], "data_offsets": [0, 2]}}).encode()
    return len(header).to_bytes(8, "little") + header + b"88"


BAD_FILES = [
    *((f"w{suffix}", POINTER, "Git LFS") for suffix in (".npy", ".npz", ".safetensors")),
    ("w.safetensors", b"\n<!DOCTYPE html><html>", "web page"),
    ("w.npy", b"", "is empty"),
    ("w.npy", 2 * written(np.save, [1.0]), "several arrays"),
    ("w.npy", gzip.compress(written(np.save, [1.0])), "gzip"),
    ("w.npy", written(np.savez, [1.0]), r"is a \.npz file"),
    ("w.npz", written(np.save, [1.0]), r"is a \.npy file"),
    ("w.npz", of_dtype("U8"), r"is a \.safetensors file"),
    ("w.npy", written(np.save, {"w": 1.0}), "holds Python objects"),
    ("w.npz", zipped({"archive/data.pkl": b"."}), "PyTorch checkpoint"),
    ("w.pt", zipped({"archive/data.pkl": b"."}), "PyTorch checkpoint"),
    ("w.safetensors", of_dtype("F8_E4M3"), "'w' in w.safetensors: the dtype F8_E4M3 is not supp"),
    ("w.npz", written(np.savez, classes=["cat"]), "'classes' in w.npz: the dtype <U3 is not supp"),
    ("w.npy", written(np.save, [1j]), "complex128 is not supported"),
    ("w.npy", written(np.save, np.ones(2, ob.bfloat16)), "save bfloat16 as .safetensors"),
]


@pytest.mark.parametrize(("name", "data", "cause"), BAD_FILES, ids=range(len(BAD_FILES)))
def test_a_file_that_cannot_be_read_has_its_cause_named(ws, name, data, cause):
    Path(name).write_bytes(data)
    with pytest.raises(ob.InvalidArgumentError, match=cause):
        ws.feed_file(name)
    assert ws.blobs() == {}


@pytest.mark.parametrize(
    "array",
    [np.arange(6.0).reshape(2, 3).T, np.arange(3, dtype=">i4"), np.float32(1), np.zeros((0, 3))],
)
def test_any_layout_is_read(ws, array):
    np.save("a.NPY.npy", array)
    members = {"b.npy": written(np.save, array), "__MACOSX/._b.npy": b"\0\5"}
    Path("b.NPZ").write_bytes(zipped(members))
    for name in [*ws.feed_file("a.NPY.npy"), *ws.feed_file("b.NPZ")]:
        assert_array_equal(ws.fetch(name), array)


def test_every_method_expands_a_tilde(ws, home):
    safetensors.numpy.save_file({"w": np.ones(2, ob.bfloat16)}, home / "in.safetensors")
    save(dense(), home / "in.onnx")
    assert ws.feed_file("~/in.safetensors") == ["w"]
    ws.export_blobs("~/out.safetensors")
    ws.load_onnx("~/in.onnx").export("~/out.onnx")
    ws.function(ob.exp).draw(1.0).save("~/out.svg")
    assert {file.suffix for file in home.glob("out.*")} == {".safetensors", ".onnx", ".svg"}
    (home / "net.pbtxt").write_text('name: "net"')
    assert utils.ReadProtoFromFile(caffe2_pb2.NetDef, "~/net.pbtxt").name == "net"


def test_a_pointer_in_place_of_a_models_weights_or_of_a_net_is_named(ws, tmp_path):
    model = save(dense(), tmp_path / "dense.onnx", external=True)
    (weights,) = (file for file in tmp_path.iterdir() if file.is_file() and file != model)
    weights.write_bytes(POINTER)
    with pytest.raises(ob.InvalidArgumentError, match="Git LFS"):
        ws.load_onnx(model)
    with pytest.raises(ob.InvalidArgumentError, match="Git LFS"):
        utils.ReadProtoFromFile(caffe2_pb2.NetDef, weights)
