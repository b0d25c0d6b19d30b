"""Planning and compiling in worker processes: their limits, and who pays when one is reached."""

import concurrent.futures
import os
import sys
import time

import numpy as np
import psutil
import pytest

import outboard as ob
from outboard_kernels.backend import CompileLimitExceeded, DeviceFailed, Requester
from outboard_kernels.cuda import planner
from outboard_kernels.cuda.compiling import codec, pool
from outboard_kernels.cuda.compiling.compiler import KERNEL_LIMIT, PLAN_LIMIT, Compiler
from outboard_server.execution.selftest.samples import guarded_update, samples
from support import servers

# Its "kernels" are words that say how to behave.
PUPPET = """
import os, time
from outboard_kernels.cuda.compiling import worker

def behave(source):
    if source.startswith("hang"):
        time.sleep(100)
    if source == "swell":
        swollen = b"x" * (400 << 20)
        time.sleep(100)
    if source == "crash":
        os._exit(3)
    return str(os.getpid()).encode()

worker.serve(behave)
"""
PUPPET_COMMAND = [sys.executable, "-c", PUPPET]


def puppets():
    return [child for child in psutil.Process().children() if child.cmdline() == PUPPET_COMMAND]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Impatient(Requester):
    is_cancelled = False

    def __init__(self, user):
        self.user = user

    def yield_point(self):
        if self.is_cancelled:
            raise ob.CancelledError


def test_programs_and_plans_cross_whole():
    for program in [*(sample.program for sample in samples()), guarded_update()]:
        for message in (program, planner.plan(program)):
            assert repr(codec.decode(codec.encode(message))) == repr(message)


@pytest.mark.parametrize(
    ("source", "limit", "error", "message"),
    [
        ("hang", {"seconds": 1}, CompileLimitExceeded, "kernels took more than 1 s"),
        ("swell", {"nbytes": 300 << 20}, CompileLimitExceeded, "more than 300 MiB of memory"),
        ("crash", {}, DeviceFailed, "its process ended with status 3"),
    ],
)
def test_a_job_past_its_limit_is_killed(source, limit, error, message):
    compiler = Compiler(PUPPET_COMMAND, kernel_limit=KERNEL_LIMIT._replace(**limit))
    with pytest.raises(error, match=message):
        compiler.compile([source, "hang too"], Requester())
    assert not puppets()


def test_planning_has_limits_of_its_own():
    compiler = Compiler(PUPPET_COMMAND, plan_limit=PLAN_LIMIT._replace(seconds=0))
    with pytest.raises(CompileLimitExceeded, match="planning the graph for the GPU took more"):
        compiler.plan(guarded_update(), {}, [], True, Requester())


def test_one_users_endless_jobs_hold_up_nobody_and_can_be_cancelled():
    compiler, ada = Compiler(PUPPET_COMMAND), Impatient("ada")
    with concurrent.futures.ThreadPoolExecutor(20) as threads:
        endless = [threads.submit(compiler.compile, [f"hang {n}"], ada) for n in range(20)]
        wait_until(lambda: len(puppets()) == pool.CORES)
        (bobs_worker,) = compiler.compile(["quick"], Impatient("bob")).values()
        assert len(puppets()) == pool.CORES + 1
        ada.is_cancelled = True
    assert all(isinstance(job.exception(), ob.CancelledError) for job in endless)
    assert [worker.pid for worker in puppets()] == [int(bobs_worker)]


def test_a_worker_is_used_again_unless_it_has_died():
    compiler = Compiler(PUPPET_COMMAND)
    first, second = (int(compiler.compile([word], Requester())[word]) for word in "ab")
    assert first == second
    (worker := psutil.Process(first)).kill()
    wait_until(lambda: worker.status() == psutil.STATUS_ZOMBIE and worker.num_threads() == 1)
    assert int(compiler.compile(["c"], Requester())["c"]) != first


def test_the_real_nvrtc_is_stopped_when_it_never_ends(tmp_path):
    pytest.importorskip("cuda.bindings.nvrtc")
    os.mkfifo(endless := tmp_path / "endless.h")  # opening it waits for a writer
    compiler = Compiler.for_gpu("sm_90", tmp_path)
    # The worker starts under the usual limit, so that only NVRTC can use up the short one.
    assert compiler.compile(["KERNEL() {}"], Requester())
    compiler._kernel_limit = KERNEL_LIMIT._replace(seconds=2)
    with pytest.raises(CompileLimitExceeded, match="took more than 2 s"):
        compiler.compile([f'#include "{endless}"'], Requester())


# Compiling a cube root never ends on this server.
STUCK_COMPILER = '''
import sys
from outboard_kernels.cuda.backend import CudaBackend
from outboard_kernels.cuda.compiling.compiler import KERNEL_LIMIT, Compiler
from outboard_server.commands.embedded import serve_parent
from outboard_server.execution.device import Device, Devices
from support.host_gpu import HostDriver

WORKER = """
import os, pathlib, sys, time
from outboard_kernels.cuda.compiling import worker
from support.host_kernels import host_binary

def compile(source):
    if "cbrt" in source:
        pathlib.Path(sys.argv[1]).write_text(str(os.getpid()))
        time.sleep(200)
    return host_binary(source)

worker.serve(compile)
"""
sign, seconds = sys.argv[1:]
driver, limit = HostDriver(), KERNEL_LIMIT._replace(seconds=float(seconds))
driver.compiler = Compiler([sys.executable, "-c", WORKER, sign], kernel_limit=limit)
serve_parent(Devices([Device(CudaBackend(driver))]))
'''


def test_only_the_caller_of_an_endless_compilation_gets_an_error(tmp_path):
    x = np.float32([0, 0])
    with (
        servers.scripted(STUCK_COMPILER, tmp_path / "stuck", "10") as server,
        ob.connect(server.address, server.token) as client,
        concurrent.futures.ThreadPoolExecutor() as threads,
    ):
        mine, theirs = client.workspace("mine"), client.workspace("theirs")
        step = theirs.function(ob.exp)
        step(x)
        stuck = threads.submit(mine.function(ob.cbrt), x)
        wait_until((tmp_path / "stuck").exists)
        assert step(x).tolist() == [1, 1]
        assert not stuck.done()
        with pytest.raises(ob.LimitError, match="took more than 10 s, and was stopped"):
            stuck.result()
        assert mine.function(ob.exp)(x[:1]).tolist() == [1]


def test_a_compilation_ends_with_its_call_or_its_server(tmp_path):
    with (
        servers.scripted(STUCK_COMPILER, sign := tmp_path / "stuck", "100") as server,
        ob.connect(server.address, server.token, reconnect=0) as client,
        concurrent.futures.ThreadPoolExecutor() as threads,
    ):
        ws = client.workspace("w")

        def stuck_worker():
            sign.unlink(missing_ok=True)
            threads.submit(ws.function(ob.cbrt), np.ones(2))
            wait_until(lambda: sign.exists() and sign.read_text())
            return psutil.Process(int(sign.read_text()))

        worker = stuck_worker()
        client.delete_workspace("w")  # which cancels its calls
        wait_until(lambda: not is_running(worker))
        ws = client.workspace("another")
        worker = stuck_worker()
        server.process.kill()
        wait_until(lambda: not is_running(worker))


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
