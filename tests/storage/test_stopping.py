"""A server that is told to stop saves at once, and work outlasts trouble with the disk."""

import contextlib
import shutil
import signal
import subprocess
import threading

import numpy as np
import pytest

import outboard as ob
from support import meters
from support.jobs import FOREVER, counter, eventually
from support.servers import TeamServer

WITH_AN_ENDLESS_KERNEL = """
import sys, threading, outboard.cli
from outboard_kernels.cpu import executable
from outboard_server.service import server

def kernel_for(instruction, *more, real=executable.kernel_for):
    if instruction.primitive != "tanh":
        return real(instruction, *more)
    return lambda *_, **__: print("stuck", file=sys.stderr, flush=True) or threading.Event().wait()

executable.kernel_for, server._EXIT_SECONDS, server._GRACE_SECONDS = kernel_for, 0.1, 0.1
outboard.cli.main()
"""


class Stuck(TeamServer):
    program = "-c", WITH_AN_ENDLESS_KERNEL


def on_hangup(action):
    """Or else a server would inherit whatever the tests were started with."""
    return lambda: signal.signal(signal.SIGHUP, action)


def in_background(work):
    def quietly():
        with contextlib.suppress(ob.Error):
            work()

    threading.Thread(target=quietly, daemon=True).start()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_stopping_saves_whatever_is_running(tmp_path, number):
    options = {"stderr": subprocess.PIPE, "preexec_fn": on_hangup(signal.SIG_DFL)}
    with Stuck(tmp_path, **options) as server, server.process.stderr as log:
        ws = server.connect("ada", reconnect=0).workspace("w")
        ws.feed("x", np.float32(1))
        in_background(ws.function(lambda: ws.__setitem__("x", ob.tanh(ws["x"]))))
        assert "stuck\n" in log

        # Neither a reader nor a save waits for it.
        server.token("bob")
        ws.share("bob", "read")
        assert server.connect("bob", reconnect=0).workspace("ada/w").fetch("x") == 1
        other = server.connect("ada", reconnect=0).workspace("other")
        other.feed("y", np.float32(2))
        ws.save()

        server.process.send_signal(number)
        assert server.process.wait() == 0
    with TeamServer(tmp_path) as server:
        client = server.connect("ada")
        assert (client.workspace("w").fetch("x"), client.workspace("other").fetch("y")) == (1, 2)


def test_under_nohup_a_hangup_is_ignored(tmp_path):
    with TeamServer(tmp_path, preexec_fn=on_hangup(signal.SIG_IGN)) as s:
        s.process.send_signal(signal.SIGHUP)
        count = counter(s.connect("ada", reconnect=0).workspace("w"))
        assert [count() for _ in range(50)][-1] == 50


def test_no_step_is_acknowledged_after_the_last_save(tmp_path):
    with TeamServer(tmp_path) as server:
        count, seen = counter(server.connect("ada").workspace("w")), []
        stepping = threading.Thread(target=lambda: seen.extend(count.map([()] * 1500)))
        stepping.start()
        eventually(lambda: server.connect("ada").workspace("w").fetch("n") > 10)
        assert server.stop() == 0
        server.start()
        stepping.join()
        assert seen == list(range(1, 1501))


def test_a_job_is_done_only_once_that_is_on_disk(tmp_path):
    with TeamServer(tmp_path, stderr=subprocess.DEVNULL) as server:
        ws = server.connect("ada").workspace("w")
        job = counter(ws).start(steps=1500, every=1500)
        with meters.full_disk(server):
            assert "cannot save" in eventually(lambda: job.waiting)
            assert (job.status, job.steps_done) == ("running", 1500)
        assert job.wait().results() == [1500]
        server.kill()
        server.start()
        assert server.connect("ada").workspace("w").job(job.id).status == "done"


def test_a_job_goes_on_if_its_cancellation_cannot_be_saved(tmp_path):
    with TeamServer(tmp_path, stderr=subprocess.DEVNULL) as server:
        job = counter(server.connect("ada").workspace("w")).start(**FOREVER)
        with meters.full_disk(server), pytest.raises(ob.StorageError):
            job.cancel()
        done = job.steps_done
        eventually(lambda: job.steps_done > done)


@pytest.mark.parametrize("lost", ["*.safetensors", "snapshot"])
def test_a_job_resumes_by_itself_after_a_repair(tmp_path, lost):
    with TeamServer(tmp_path, stderr=subprocess.DEVNULL) as server:
        counter(server.connect("ada").workspace("w")).start(**FOREVER)
        server.stop()
        file = next(tmp_path.glob(f"workspaces/*/{lost}"))
        file.rename(tmp_path / "backup")
        server.start()

        def jobs():
            return [row.job for row in meters.overview(server, "ada").jobs]

        def steps_done():
            return sum(job.steps_done for job in jobs())

        if lost != "snapshot":
            assert "is damaged" in eventually(lambda: jobs()[0].waiting)
        before = steps_done()
        (tmp_path / "backup").rename(file)
        eventually(lambda: steps_done() > before + 1)


def test_a_folder_that_has_gone_is_written_again_from_memory(tmp_path):
    with TeamServer(tmp_path) as server:
        ws = server.connect("ada").workspace("w")
        ws.feed("x", np.float32(1))
        ws.checkpoint("first")
        (folder,) = tmp_path.glob("workspaces/*")
        shutil.move(folder, tmp_path / "backup")
        ws.feed("y", np.float32(2))
        ws.save()
        assert ws.checkpoints() == []

        # What is in memory stays, and the backup's checkpoints join it.
        shutil.copytree(tmp_path / "backup", folder, dirs_exist_ok=True)
        ws.feed("x", np.float32(3))
        assert server.stop() == 0
        server.start()
        assert (ws.fetch("x"), ws.fetch("y")) == (3, 2)
        ws.restore("first")
        assert ws.fetch("x") == 1


def test_a_folder_that_is_put_back_under_an_unloaded_workspace_is_left_whole(tmp_path):
    with TeamServer(tmp_path, stderr=subprocess.DEVNULL) as server:
        server.token("bob")
        ws = server.connect("ada").workspace("w")
        ws.feed("x", np.float32(1))
        ws.checkpoint("old")
        ws.feed("x", np.float32(2))
        ws.save()
        (folder,) = tmp_path.glob("workspaces/*")
        shutil.copytree(folder, tmp_path / "backup")
        with server.connect("ada") as later:
            later.workspace("w").feed("x", np.float32(3))
        server.stop()
        server.start()
        for file in folder.glob("*.safetensors"):
            file.write_bytes(bytes(file.stat().st_size))
        with pytest.raises(ob.StorageError, match="damaged"):
            ws.save()
        shutil.copytree(tmp_path / "backup", folder, dirs_exist_ok=True)
        ws.delete_checkpoint("old")
        ws.share("bob", "read")
        assert server.connect("bob").workspace("ada/w").fetch("x") == 2
