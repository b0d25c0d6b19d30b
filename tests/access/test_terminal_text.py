"""What one user names or writes reaches another's terminal only as text."""

import io
import sys
import traceback
import unicodedata

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import TensorProto, helper

import outboard as ob
from outboard._src.transport import progress
from outboard.caffe2 import core
from outboard.cli import main
from outboard_protocol import errors
from support.servers import TeamServer

HOSTILE = "\x1b[2J\x07\x9b1m\x7f\r\b\u202e\u2066\u2028[red]\nforged"
X = np.ones((2, 3), np.float32)


def assert_is_text(text):
    """It shows the hostile text, and neither steers a terminal nor starts a line of its own."""
    assert "forged" in text
    assert "\nforged" not in text
    assert all(character.isprintable() or character == "\n" for character in text), ascii(text)


def hostile_model(operator="Mul"):
    x, y = (
        helper.make_tensor_value_info(name + HOSTILE, TensorProto.FLOAT, [HOSTILE, 3])
        for name in "xy"
    )
    weight = onnx.numpy_helper.from_array(X, "w" + HOSTILE)
    node = helper.make_node(operator, [x.name, weight.name], [y.name], HOSTILE)
    graph = helper.make_graph([node], HOSTILE, [x], [y], [weight])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    with TeamServer(tmp_path_factory.mktemp("data")) as server:
        yield server


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    onnx.save(hostile_model(), folder / "m.onnx")
    onnx.save(hostile_model(HOSTILE), folder / "unsupported.onnx")
    np.save(folder / "x.npy", X)
    return folder


@pytest.fixture(scope="module")
def shared(team, files):
    """Ada's view of a workspace in which Bob has chosen every text that he can."""
    team.token("ada")
    ws = team.connect("bob").workspace("w")
    ws.share("ada", "write")
    ws.feed(HOSTILE, X)
    ws.load_onnx(files / "m.onnx")

    def check(x):
        ob.check(x < 0, HOSTILE)

    def echo(**named):
        return {HOSTILE: named[HOSTILE] + ws[HOSTILE]}

    check.__name__ = HOSTILE
    ws.function(check).save(HOSTILE, X)
    ws.function(echo).save("echo", **{HOSTILE: X})
    with pytest.raises(ob.CheckError):
        ws.function(check).start(X, steps=1).wait()
    ws.checkpoint(HOSTILE)
    return team.connect("ada").workspace("bob/w")


FAILURES = {
    "a check": lambda ws: ws.load_function(HOSTILE)(X),
    "a check in a pipeline": lambda ws: list(ws.load_function(HOSTILE).map([X])),
    "a job": lambda ws: ws.jobs()[0].wait(),
    "a function's parameters": lambda ws: ws.load_function("echo")(),
    "a function's argument": lambda ws: ws.load_function("echo")(**{HOSTILE: X[0]}),
    "a model's ports": lambda ws: ws.model("m")(),
    "a model's axes": lambda ws: ws.model("m")(X[0]),
    "a model's node": lambda ws: ws.model("m")(np.ones((5, 3), np.float32)),
    "a blob's shape": lambda ws: ws.function(lambda: ws[HOSTILE] @ ws[HOSTILE])(),
    "a suggestion": lambda ws: ws.fetch(HOSTILE[1:]),
    "a checkpoint": lambda ws: ws.checkpoint(HOSTILE),
}


@pytest.mark.parametrize("name", FAILURES)
def test_errors(shared, name):
    with pytest.raises(ob.Error) as caught:
        FAILURES[name](shared)
    assert_is_text("".join(traceback.format_exception(caught.value)))
    assert_is_text(caught.value.args[0])


def traced_blob(ws):
    shown = []
    ws.function(lambda: shown.append(repr(ws[HOSTILE]) + HOSTILE[-6:]))()
    return shown[0]


SHOWN = {
    "model": lambda ws: ws.model("m"),
    "ports": lambda ws: ws.model("m").inputs,
    "port": lambda ws: ws.model("m").outputs["y" + HOSTILE],
    "jobs": lambda ws: ws.jobs(),
    "job's error": lambda ws: ws.jobs()[0].error,
    "checkpoint": lambda ws: ws.checkpoints()[0],
    "profile": lambda ws: ws.model("m").profile(X),
    "drawing": lambda ws: ws.load_function("echo").draw(**{HOSTILE: X}).svg,
    "traced tensor": traced_blob,
}


@pytest.mark.parametrize("name", SHOWN)
def test_reprs_and_tables(shared, name):
    shown = SHOWN[name](shared)
    assert_is_text(str(shown))
    assert_is_text(repr(shown))


def test_a_caffe2_blob():
    assert_is_text(repr(core.BlobReference(HOSTILE)))


@pytest.mark.parametrize(
    "command",
    [
        "ls -w bob/w",
        "ls -w bob/w --json",
        "run m -w bob/w",
        "run m -w bob/w -i x.npy",
        "run m -w bob/w -i x.npy --json",
        "run unsupported.onnx",
        "put m.onnx --json",
    ],
)
def test_commands(team, shared, files, monkeypatch, command):
    monkeypatch.chdir(files)
    assert_is_text(
        CliRunner().invoke(main, command, env=team.environment("ada"), color=True).output
    )


def test_top(team, shared):
    ws = team.connect("bob").workspace("[red]")

    def spin():
        return ob.zeros(1)

    spin.__name__ = HOSTILE[-10:]
    job = ws.function(spin).start(steps=10**9, every=10**9)
    team.token("root", is_admin=True)
    output = CliRunner().invoke(main, "top", env=team.environment("root"), color=True).output
    job.cancel()
    assert_is_text(output)
    assert "[red]" in output


def test_a_progress_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    with progress.progress_bar(HOSTILE, 1 << 40):
        assert_is_text(progress._display().tasks[0].description)


def test_every_control_is_escaped_and_ordinary_text_is_not():
    characters = map(chr, range(sys.maxunicode + 1))
    directions = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}
    controls = "".join(
        c
        for c in characters
        if unicodedata.category(c) in ("Cc", "Cs", "Zl", "Zp")
        or unicodedata.bidirectional(c) in directions
    )
    shown = str(ob.Error(controls))
    assert shown.encode().decode("unicode_escape") == controls
    assert shown.isascii()
    assert shown.isprintable()
    assert errors.escaped(shown) == shown
    ordinary = "größe 重み\u3000می\u200cخوش 👩\u200d🔬 C:\\new 10\u00a0kB"
    assert str(ob.Error(ordinary)) == ordinary


def test_a_compilers_report_keeps_its_lines():
    error = ob.DeviceError("NVRTC failed:\nkernel.cu(3): error\x1b")
    assert str(error) == "NVRTC failed:\n  kernel.cu(3): error\\x1b"
    assert str(ob.DeviceError(str(error))) == str(error)
