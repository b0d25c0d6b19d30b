"""What eager tensors and large feeds hold, and when they let go of it."""

import gc
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import outboard as ob
from support import servers


@pytest.fixture(scope="module")
def lone_server():
    with servers.running() as server:
        yield server


def resident(server):
    return psutil.Process(server.process.pid).memory_info().rss


def eventually(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def test_10_000_operations_leave_memory_flat(lone_server):
    with ob.connect(lone_server.address, lone_server.token) as client:
        x = client.workspace("flat").tensor(np.zeros(25_000, np.float32))
        for count in range(5_500):
            if count == 500:
                before = resident(lone_server)
            x = x * 1.0 + count
        assert resident(lone_server) - before < 5 << 20
        assert x[0].item() == sum(range(5_500))


def test_a_tensor_is_freed_when_dropped_or_when_its_client_closes(lone_server):
    before = resident(lone_server)

    def is_freed():
        return resident(lone_server) < before + (40 << 20)

    with ob.connect(lone_server.address, lone_server.token) as client, client.workspace("w"):
        large = ob.ones(1 << 25) + 1
        assert not is_freed()
        del large
        assert eventually(is_freed, 5)
        kept = ob.ones(1 << 25) + 1
    assert eventually(is_freed, 5)
    assert kept.shape == (1 << 25,)


def test_tensors_are_freed_when_their_client_dies(lone_server):
    code = """
import os, outboard as ob
with ob.connect().workspace("w"):
    large = ob.ones(1 << 25) + 1
os.kill(os.getpid(), 9)
"""
    gc.collect()
    limit = resident(lone_server) + (40 << 20)
    subprocess.run([sys.executable, "-c", code], env=lone_server.environment, check=False)
    assert resident(lone_server) > limit
    assert eventually(lambda: resident(lone_server) < limit, 30)


def test_tensors_outlive_a_fork_and_the_child_can_read_them(lone_server):
    code = """
import os, time, outboard as ob
x = ob.connect().workspace("w").tensor(2)
if os.fork() == 0:
    print((x + 1).item(), flush=True)
    del x
    time.sleep(0.2)
    os._exit(0)
os.wait()
from outboard_protocol.wire import SESSION_GRACE_SECONDS
time.sleep(SESSION_GRACE_SECONDS + 1)
print((x * x).item())
"""
    assert servers.run_python(code, env=lone_server.environment) == "3\n4\n"


@pytest.mark.skipif(sys.platform != "linux", reason="counts memory as Linux does")
def test_a_memmap_is_fed_without_being_held(lone_server, tmp_path):
    code = """
import sys, numpy as np, outboard as ob
ws = ob.connect().workspace("memmap")
def peak():
    return int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
before = peak()
ws.feed("data", np.load(sys.argv[1], mmap_mode="r"))
print(*ws.fetch("data", np.s_[-2:]), peak() - before)
"""
    np.save(tmp_path / "data.npy", np.arange(1 << 26, dtype=np.int32))
    printed = servers.run_python(code, tmp_path / "data.npy", env=lone_server.environment)
    *last, kib = map(int, printed.split())
    assert last == [2**26 - 2, 2**26 - 1]
    assert kib < 80 << 10
