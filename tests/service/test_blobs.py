import contextlib
import os
import pty
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

import outboard as ob
from support import servers
from support.table import ALL

BASE = np.random.default_rng(0).random((3, 700, 500), np.float32)  # several chunks
LAYOUTS = {
    "transposed": BASE.T,
    "strided": BASE[::-1, ::2, 1:],
    "broadcast": np.broadcast_to(BASE[0, 0], (900, 500)),
    "big-endian": BASE.astype(">f4"),
    "big-endian and strided": BASE.astype(">f8")[0, :3, ::2],
    "one long row": BASE.reshape(1, -1),
    "scalar": np.array(2.5),
    "big-endian scalar": np.array(3, ">i2"),
    "NumPy scalar": np.float32(1),
    "empty": np.zeros((0, 3), np.int8),
    "read-only": np.frombuffer(b"abcd", np.uint8),
    "bfloat16, transposed": BASE.astype(ob.bfloat16).T,
    **{str(dtype): (BASE[0, :2, :9] * 3).astype(dtype) for dtype in ALL},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_array_comes_back_whole_and_writable(ws, layout):
    array = LAYOUTS[layout]
    ws.feed("x", array)
    for back in (ws.fetch("x"), *ws.function(lambda x: (x, ws["x"]))(array)):
        assert (back.dtype.name, back.shape) == (array.dtype.name, array.shape)
        assert back.dtype.isnative
        assert (back == array).all()
        back[...] = 0
    assert (ws.fetch("x") == array).all()


LARGE_TRANSFER = """
import resource, numpy as np, outboard as ob
ws = ob.connect().workspace("large")
pattern = np.arange(251, dtype=np.uint8)
ws.feed("x", np.resize(pattern, 2**31 + 1))
back = ws.fetch("x")
assert back.shape == (2**31 + 1,) and back.flags.writeable
block = np.tile(pattern, 2**14)
for start in range(0, back.size, block.size):
    part = back[start : start + block.size]
    assert (part == block[: part.size]).all()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_more_than_2_gib_travel_without_a_second_copy():
    servers.need(psutil.virtual_memory().available > 6 << 30, "6 GiB of memory")
    with servers.running() as server:
        client_kib = int(servers.run_python(LARGE_TRANSFER, env=server.environment))
        status = Path(f"/proc/{server.process.pid}/status").read_text()
    server_kib = int(status.partition("VmHWM:")[2].split()[0])
    assert max(client_kib, server_kib) * 1024 <= 1.3 * 2**31


def test_a_fetch_that_overlaps_steps_returns_one_version(ws):
    ws.feed("x", np.zeros(1 << 20, np.int32))

    @ws.function
    def step():
        ws["x"] += 1

    running = threading.Thread(target=lambda: list(step.map([()] * 60)))
    running.start()
    versions = []
    while running.is_alive():
        versions.append(np.unique(ws.fetch("x")).tolist())
    assert {len(version) for version in versions} == {1}
    assert ws.fetch("x")[0] == 60


def test_blobs_are_listed_replaced_and_deleted(ws):
    names = ["../up", "@at", "%1", "with space", "ü/模型\n", "[bold]", "x" * 1024]
    for name in names:
        ws.feed(name, [1.5, 2])
        ws.feed(name, [[1], [2]])
    assert ws.blobs() == dict.fromkeys(names, (np.int64, (2, 1)))
    assert ws.function(lambda: sum(ws[name].sum() for name in names))() == 3 * len(names)
    ws.delete("../up")
    assert "../up" not in ws
    for missing in (ws.fetch, ws.delete):
        with pytest.raises(ob.BlobNotFoundError, match="'with_space'; did you mean 'with space'"):
            missing("with_space")


def test_a_long_list_of_blobs_comes_whole(ws):
    names = [f"{number:04}" + "𝒙" * 1000 for number in range(1100)]  # noqa: RUF001
    ws.function(lambda: [ws.__setitem__(name, 0) for name in names])()
    assert list(ws.blobs()) == names


def test_workspaces_are_separate_and_outlive_a_client(server, client):
    with ob.connect(server.address, server.token) as first:
        first.workspace("Zoë's 100%").feed("x", 1)
    assert "Zoë's 100%" in client.workspaces()
    assert client.workspace("Zoë's 100%").fetch("x") == 1
    assert client.workspace("zoë's 100%").blobs() == {}
    client.delete_workspace("Zoë's 100%")
    assert "Zoë's 100%" not in client.workspaces()
    with pytest.raises(ob.WorkspaceNotFoundError):
        client.delete_workspace("Zoë's 100%")


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("x" * 20_000, 1, ob.LimitError, "20,000 characters"),
        ("", 1, ob.InvalidArgumentError, "empty"),
        (7, 1, ob.InvalidArgumentError, "must be a str"),
        ("\udc80", 1, ob.InvalidArgumentError, "not Unicode"),
        ("x", ["text"], ob.DtypeError, "not supported"),
        ("x", np.ones(2, complex), ob.DtypeError, "not supported"),
        ("x", None, ob.DtypeError, "object is not supported"),
        ("x", [[1], [2, 3]], ob.InvalidArgumentError, "not an array"),
        ("x", np.ma.masked_less([1, 2], 2), ob.InvalidArgumentError, "mask"),
        ("x", np.ones([1] * 17), ob.LimitError, "rank 17"),
        ("x", np.broadcast_to(1, (2**20, 2**20)), ob.OutOfMemoryError, "bytes"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_bad_feed_is_refused_and_changes_nothing(ws, name, value, error, message):
    ws.feed("x", 5)
    with pytest.raises(error, match=message):
        ws.feed(name, value)
    assert (list(ws.blobs()), ws.fetch("x")) == (["x"], 5)


@pytest.mark.parametrize("name", ["", "a/b/c", "line\n", "x" * 20_000], ids=len)
def test_a_bad_workspace_name_is_refused(client, name):
    with pytest.raises(ob.InvalidArgumentError, match="workspace"):
        client.workspace(name)


def test_a_large_transfer_shows_progress_on_a_terminal_only(server):
    code = """
import numpy as np, outboard as ob
client = ob.connect()
client.workspace("progress").feed("[/red]", np.ones(1 << 27, np.uint8))
client.workspace("progress").fetch("[/red]")
client.delete_workspace("progress")
"""
    command, environment = [sys.executable, "-c", code], server.environment | {"TERM": "xterm"}
    assert subprocess.run(command, env=environment, capture_output=True, check=True).stderr == b""
    screen, terminal = pty.openpty()
    shown = b""
    with subprocess.Popen(command, env=environment, stderr=terminal) as process:
        os.close(terminal)
        with os.fdopen(screen, "rb", buffering=0) as reader, contextlib.suppress(OSError):
            while data := reader.read(4096):
                shown += data
    assert process.returncode == 0
    assert b"sending '[/red]'" in shown
    assert b"receiving '[/red]'" in shown
