"""After a sticky CUDA error no call can succeed, so the server must end, wherever it is met."""

import numpy as np
import pytest

import outboard as ob
from outboard_kernels.backend import DeviceFailed
from outboard_kernels.cuda.backend import CudaBackend
from support import servers
from support.engine import Engine, blob

# The GPU breaks at the first use of the named call after a file has appeared.
BREAKING_GPU = """
import sys
from pathlib import Path

from outboard_kernels.backend import DeviceFailed
from outboard_kernels.cuda.backend import CudaBackend
from outboard_server.commands.embedded import serve_parent
from outboard_server.execution.device import Device, Devices
from outboard_server.service import upkeep
from support.host_gpu import HostDriver

culprit, folder = sys.argv[1], Path(sys.argv[2])
driver, broken = HostDriver(), []
upkeep._SECONDS = 0.1 if culprit == "synchronize" else 1000

def breaking(name, call):
    def broken_call(*arguments):
        if broken or (name == culprit and (folder / "break").exists()):
            broken.append(name)
            raise DeviceFailed("an illegal memory access was encountered")
        return call(*arguments)
    return broken_call

for name in ("read", "write", "load", "gemm", "capture", "synchronize"):
    setattr(driver, name, breaking(name, getattr(driver, name)))
serve_parent(Devices([Device(CudaBackend(driver))]), folder / "data")
"""

ONES = np.ones((2, 2), np.float32)
LARGE = np.ones((1, 64, 64, 64), np.float32)
CASES = {
    "a download": ("read", lambda ws: ws.fetch("x")),
    "an upload": ("write", lambda ws: (ws.feed("y", ONES), ws.function(lambda: ws["y"] + 1)())),
    "a compilation": ("load", lambda ws: ws.function(ob.exp)(ONES)),
    "a launch": ("gemm", lambda ws: ws.function(ob.matmul)(ONES, ONES)),
    "idleness": ("synchronize", None),
}


@pytest.mark.parametrize("case", CASES)
def test_a_sticky_error_ends_the_server(tmp_path, case):
    culprit, call = CASES[case]
    with (
        servers.scripted(BREAKING_GPU, culprit, tmp_path) as server,
        ob.connect(server.address, server.token, reconnect=0) as client,
    ):
        ws = client.workspace("w")
        ws.feed("x", ONES)

        @ws.function
        def double():
            ws["x"] = 2 * ws["x"]

        double()
        ws.save()
        (tmp_path / "break").touch()
        if call:
            with pytest.raises(ob.DeviceError, match="illegal memory access"):
                call(ws)
        assert server.process.wait(60) != 0
        assert "only a new process can use it: an illegal memory" in server.process.stderr.read()
    with ob.embedded(data=tmp_path / "data", device="cpu") as client:
        np.testing.assert_array_equal(client.workspace("w").fetch("x"), 2 * ONES)


def test_a_trial_does_not_swallow_a_sticky_error(emulated):
    def fail(*_):
        emulated.synchronize = fail
        raise DeviceFailed("an illegal memory access was encountered")

    engines = emulated.engines
    emulated.engines = lambda problem: (e._replace(launch=fail) for e in [*engines(problem)] * 2)
    backend, heard = CudaBackend(emulated), []
    backend.on_fatal_error = heard.append
    with pytest.raises(DeviceFailed, match="illegal memory access"):
        Engine(backend).run(ob.conv, LARGE, np.ones((64, 64, 1, 1), np.float32))
    assert len(heard) == 1


def test_an_error_that_passes_fails_only_its_own_call(emulated):
    def fail(*_):
        raise DeviceFailed("CUBLAS_STATUS_NOT_SUPPORTED")

    backend, emulated.gemm = CudaBackend(emulated), fail
    backend.on_fatal_error = pytest.fail
    engine = Engine(backend)
    with pytest.raises(DeviceFailed, match="NOT_SUPPORTED"):
        engine.run(ob.matmul, ONES, ONES)
    assert engine.run(ob.sum, ONES) == [4]


def training(emulated, warm_runs):
    """Return an engine, a step that doubles two of its blobs, and a list for fatal errors."""
    backend, heard = CudaBackend(emulated), []
    backend.on_fatal_error = heard.append
    engine = Engine(backend)
    engine.feed_together({"a": ONES.copy(), "b": np.ones(3, np.float32)})

    def step():
        return blob("a", blob("a") @ ONES).sum(), blob("b", 2 * blob("b"))

    for _ in range(warm_runs):
        engine.run(step)
    return engine, step, heard


def fail_once(monkeypatch, driver, name, error):
    def fail(*_):
        monkeypatch.undo()
        raise error("it passes")

    monkeypatch.setattr(driver, name, fail)


@pytest.mark.parametrize("warm_runs", [0, 1, 3])
@pytest.mark.parametrize("error", [DeviceFailed, MemoryError])
def test_any_error_after_blobs_were_overwritten_is_fatal(emulated, monkeypatch, error, warm_runs):
    engine, step, heard = training(emulated, warm_runs)
    fail_once(monkeypatch, emulated, "read", error)
    with pytest.raises(DeviceFailed, match="half done: it passes"):
        engine.run(step)
    assert len(heard) == 1
    with pytest.raises(DeviceFailed):  # So no snapshot can take the overwritten blob.
        engine.fetch("a")


def test_an_error_before_blobs_are_overwritten_leaves_them_as_they_were(emulated, monkeypatch):
    engine, step, heard = training(emulated, warm_runs=0)
    fail_once(monkeypatch, emulated, "gemm", DeviceFailed)
    with pytest.raises(DeviceFailed, match="it passes"):
        engine.run(step)
    assert not heard
    np.testing.assert_array_equal(engine.fetch("a"), ONES)
    np.testing.assert_array_equal(engine.fetch("b"), [1, 1, 1])
