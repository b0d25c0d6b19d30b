"""With each write to the disk failing in turn, a server's answer is true of memory and of the disk.

Every attempt has a workspace of its own. Its folder is copied when the call ends, and at last a
fresh server opens all the copies. The test tries every fourth point. This tries them all, also
with the later writes failing:

    PYTHONPATH=tests python tests/storage/test_failing_calls.py
"""

import contextlib
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import outboard as ob
from outboard.durability import recover
from outboard_server.execution.residency import ManagedTensor
from outboard_server.state.contents import Contents, Image
from outboard_server.state.storage.files import hashed_name
from outboard_server.state.storage.folder import Checkpoint
from outboard_server.state.storage.store import Store
from support.failing_disk import MODES, FailingServer
from support.jobs import FOREVER
from support.servers import TeamServer

MOST_POINTS = 50


def shown(client, name):
    if name not in client.workspaces():
        return {"exists": False}
    try:
        ws = client.workspace(name)
    except ob.StorageError:
        return {"exists": "damaged"}
    return {
        "exists": True,
        "x": int(ws.fetch("x")) if "x" in ws else None,
        "grants": ws.grants(),
        "checkpoints": {each.name: each.created for each in ws.checkpoints()},
        "jobs": [job.status for job in ws.jobs()],
    }


def is_in_doubt(error):
    return "refused to undo" in str(error)


def start_job(ws, **options):
    """It goes on until the blob "stop" is fed."""

    @ws.function
    def step():
        ob.check(ws["stop"] == 0, "stopped")

    return step.start(**(options or FOREVER))


def end_job(attempt):
    attempt.ws.feed("stop", 1)
    # An end that cannot be saved is tried again, so a single failure only delays it.
    while attempt.job.status == "running":
        if attempt.mode != "once" and (reason := attempt.job.waiting):
            raise ob.StorageError(reason)
        time.sleep(0.005)


class Operation(NamedTuple):
    call: Callable
    effect: dict  # on what is shown
    job: dict | None = None  # the options of a job to start beforehand
    is_new: bool = False  # whether it makes the workspace


OPERATIONS = {
    "start a job": Operation(lambda a: start_job(a.ws), {"jobs": ["running"]}),
    "cancel a job": Operation(lambda a: a.job.cancel(), {"jobs": ["cancelled"]}, FOREVER),
    "end a job": Operation(end_job, {"jobs": ["failed"]}, FOREVER),
    "delete a job": Operation(lambda a: a.job.delete(), {"jobs": []}, {"steps": 1}),
    "create": Operation(lambda a: a.client.workspace(a.name), {"exists": True}, is_new=True),
    "fork": Operation(lambda a: a.client.workspace("origin").fork(a.name), {"x": 7}, is_new=True),
    "share": Operation(lambda a: a.ws.share("bob", "write"), {"grants": {"bob": "write"}}),
    "unshare": Operation(lambda a: a.ws.unshare("bob"), {"grants": {}}),
    "save": Operation(lambda a: a.ws.save(), {"x": 3}),
    "checkpoint": Operation(lambda a: a.ws.checkpoint("new"), {"kept": {"old": 1, "new": 3}}),
    "replace": Operation(lambda a: a.ws.checkpoint("old", replace=True), {"kept": {"old": 3}}),
    "restore": Operation(lambda a: a.ws.restore("old"), {"x": 1}),
    "delete a checkpoint": Operation(lambda a: a.ws.delete_checkpoint("old"), {"kept": {}}),
    "recover": Operation(lambda a: recover(a.client, a.name, "old"), {"x": 1}),
    "delete": Operation(lambda a: a.client.delete_workspace(a.name), {"exists": False}),
}


def make_damaged_workspaces(data):
    data.mkdir()
    list((store := Store(data)).survey())
    for point in range(MOST_POINTS):
        image = Image(Contents({"x": ManagedTensor(np.array(1))}))
        folder = store.create(f"ada/recover {point}", image, 8, [])
        folder.add_checkpoint(Checkpoint({}, "old", nbytes=8), image, False, lambda growth: None)
        (folder.path / "snapshot").write_bytes(b"damaged")


class Attempt:
    """One operation with one point of failure."""

    def __init__(self, server, client, kind, mode, point):
        self.client, self.mode, self.name = client, mode, f"{kind} {point}"
        self.operation = operation = OPERATIONS[kind]
        self.ws = None
        if not (operation.is_new or kind == "recover"):
            self.ws = client.workspace("template").fork(self.name)
            self.ws.checkpoint("old")
            self.ws.feed("x", 2)
            self.ws.share("bob", "read")  # which also saves
        if operation.job:
            self.job = start_job(self.ws, **operation.job)
            if operation.job is not FOREVER:
                self.job.wait()
        self.before = self.saved = shown(client, self.name)
        if self.ws:
            self.ws.feed("x", 3)
            self.before = self.saved | {"x": 3}

        server.switch.fail_at(point, mode)
        try:
            operation.call(self)
            self.error = None
        except ob.StorageError as error:
            self.error = error
        self.has_failed = server.switch.has_failed
        folder = server.data / "workspaces" / hashed_name(f"ada/{self.name}")
        if folder.exists():
            copy = server.data.with_name("copy") / "workspaces" / folder.name
            # A job that cannot save its end goes on trying, and so makes and removes files.
            with contextlib.suppress(shutil.Error):
                shutil.copytree(folder, copy)
        if kind == "recover":  # which is shown only by loading it
            server.switch.repair()
        self.live = shown(client, self.name)
        server.switch.repair()
        if self.live["exists"]:
            client.delete_workspace(self.name)

    def check(self, fresh):
        on_disk, kept = shown(fresh, self.name), {}
        for name in on_disk.get("checkpoints", ()):
            if not self.operation.job:
                (ws := fresh.workspace(self.name)).restore(name)
                kept[name] = int(ws.fetch("x"))
        if "running" in on_disk.get("jobs", ()):
            fresh.delete_workspace(self.name)

        if self.error is None:
            assert (on_disk | {"kept": kept}).items() >= self.operation.effect.items()
            # Only deleting a checkpoint leaves the workspace's other changes unsaved.
            assert on_disk in (self.live, "kept" in self.operation.effect and self.live | {"x": 2})
        elif is_in_doubt(self.error):
            assert self.mode == "all from then on"
            assert self.live == self.before
        else:
            assert self.live == self.before
            assert on_disk in (self.saved, self.before)


def try_points(tmp_path, mode, stride=1):
    make_damaged_workspaces(tmp_path / "data")
    attempts = []
    with FailingServer(tmp_path / "data", stderr=subprocess.DEVNULL) as server:
        client = server.connect("ada")
        server.token("bob")
        for name, x in (("origin", 7), ("template", 1)):
            (ws := client.workspace(name)).feed("x", x)
            ws.feed("stop", 0)
            ws.save()
        for number, kind in enumerate(OPERATIONS):
            for point in range(number % stride, MOST_POINTS, stride):
                attempts.append(attempt := Attempt(server, client, kind, mode, point))
                if not attempt.has_failed:
                    break
            assert (attempt.error, attempt.has_failed, point >= 3) == (None, False, True), kind

    with TeamServer(tmp_path / "copy", stderr=subprocess.DEVNULL) as server:
        fresh = server.connect("ada")
        for attempt in attempts:
            try:
                attempt.check(fresh)
            except AssertionError as failure:
                failure.add_note(f"at {attempt.name!r}, which raised {attempt.error!r}")
                raise
    return [attempt for attempt in attempts if attempt.has_failed]


def test_every_durable_call_is_on_disk_or_has_changed_nothing(tmp_path):
    assert len(try_points(tmp_path, "once", stride=4)) > 50


if __name__ == "__main__":
    for mode in MODES:
        with tempfile.TemporaryDirectory() as folder:
            errors = [attempt.error for attempt in try_points(Path(folder), mode)]
        raised, in_doubt = sum(map(bool, errors)), sum(map(is_in_doubt, errors))
        print(f"{mode}: {len(errors)} points, {raised} raised, {in_doubt} in doubt", flush=True)
