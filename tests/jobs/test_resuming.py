"""Wherever a crash or a failed write comes, a job ends as an unbroken one does."""

import itertools
import random
import shutil
import subprocess

import numpy as np
import pytest

import outboard as ob
from outboard_server.service.jobs import records
from outboard_server.state.storage import files
from outboard_server.state.storage.store import Store
from support.failing_disk import FailingServer
from support.jobs import counter, eventually
from support.servers import TeamServer

MOST_GAP = 12  # between the calls on the disk that are tried; 1 tries them all


def start(ws, scores, evaluate_every):
    """Start a random walk that stops early. Its evaluations follow the scores, with some noise."""
    ws.seed(0)
    ws.feed("n", np.int64(0)), ws.feed("w", np.zeros(3, np.float32))

    @ws.function
    def step():
        ws["n"], ws["w"] = ws["n"] + 1, ws["w"] + ob.random.normal((3,))
        return ws["w"]

    def evaluate():
        noise = ob.tanh(ws["w"].sum()) + ob.random.uniform(())
        return ob.asarray(np.float32(scores))[ws["n"] // evaluate_every - 1] + noise / 10

    steps, options = len(scores) * evaluate_every, {"keep_best": True, "patience": 2}
    options |= {"name": "walk", "evaluate": evaluate, "evaluate_every": evaluate_every}
    return lambda: step.start(steps=steps, every=evaluate_every + 1, **options)


def outcome(ws):
    job = ws.job("walk").wait()
    history = [(x.step, x.result.tolist(), x.evaluation) for x in job.history()]
    checkpoints = [checkpoint.name for checkpoint in ws.checkpoints()]
    ws.restore(job.best.checkpoint)
    state = ws.fetch("n"), ws.fetch("w").tolist(), ws.function(lambda: ob.random.uniform(()))()
    assert (checkpoints, state[0], job.stopped_early) == (
        [job.best.checkpoint],
        job.best.step,
        True,
    )
    return history, job.best, state


def best_steps_on_disk(data):
    """Check that each saved job's best checkpoint holds its step, and return those steps."""
    steps = set()
    for _, folder in Store(data).survey():
        for job in map(records.job_of, folder.outline.jobs.values()):
            steps.add(job.best.step)
            if job.best.step:
                blobs = folder.load_checkpoint(job.best.checkpoint).contents.blobs
                assert blobs["n"].read() == job.best.step
    return steps


def test_a_disk_that_stops_at_a_seeded_call(tmp_path):
    """The job is copied as a crash would leave it, and then goes on with the disk repaired."""
    gaps = random.Random(0)
    crashed, scores = tmp_path / "crashed", [5, 4, 6, 6, 0]
    with FailingServer(tmp_path / "data", stderr=subprocess.DEVNULL) as server:
        ada = server.connect("ada")
        start(ada.workspace("unbroken"), scores, 2)()
        expected = outcome(ada.workspace("unbroken"))
        for point in itertools.accumulate(iter(lambda: gaps.randint(1, MOST_GAP), None)):
            begin = start(ws := ada.workspace(f"at {point}"), scores, 2)
            server.switch.fail_at(point, "all from then on")
            try:
                job = begin()
            except ob.StorageError:
                server.switch.repair()
                continue
            eventually(lambda job=job: job.waiting or job.status != "running")
            if not server.switch.has_failed:
                break
            assert not job.best or job.best.checkpoint == f"walk-best-{job.best.step}"
            folder = f"workspaces/{files.hashed_name(f'ada/{ws.name}')}"
            shutil.copytree(server.data / folder, crashed / folder)
            server.switch.repair()
            assert outcome(ws) == expected, point
    assert best_steps_on_disk(crashed) == {0, 2, 4}

    server = TeamServer(crashed)
    server.token("ada")
    with server:
        ada = server.connect("ada")
        for name in ada.workspaces():
            assert outcome(ada.workspace(name)) == expected, name


def test_kills(tmp_path):
    scores, moments = [*range(12, 0, -1), 9, 9, 0], random.Random(0)
    with TeamServer(tmp_path) as server:
        ada = server.connect("ada")
        start(ada.workspace("unbroken"), scores, 40)()
        expected = outcome(ada.workspace("unbroken"))
        job = start(ada.workspace("killed"), scores, 40)()
        for step in sorted(moments.sample(range(400), 2)):
            eventually(lambda step=step: job.steps_done >= step)
            server.kill()
            best_steps_on_disk(tmp_path)
            server.start()
        assert outcome(server.connect("ada").workspace("killed")) == expected


def test_the_workspaces_that_a_job_reads_are_saved_with_it(tmp_path):
    with TeamServer(tmp_path) as server:
        train, valid, ws = map(server.connect("ada").workspace, ("train", "valid", "fit"))
        train.feed("x", np.int64(-1))
        train.save()
        train.feed("x", np.int64(2)), valid.feed("x", np.int64(10))
        count = counter(ws)
        step = ws.function(lambda: count() * train["x"])
        step.start(steps=300, every=300, name="fit", evaluate=lambda: ws["n"] * valid["x"])
        server.kill()
        server.start()
        ada = server.connect("ada")
        assert [ada.workspace(name).fetch("x") for name in ("train", "valid")] == [2, 10]
        assert ada.workspace("fit").job("fit").wait().history()[0][2:] == (600, 3000)


def test_a_failed_evaluation_is_resumed_after_a_kill_and_only_by_its_user(tmp_path):
    with TeamServer(tmp_path) as server:
        server.token("bob")
        data, ws = map(server.connect("ada").workspace, ("data", "fit"))
        ws.share("bob", "write")
        data.feed("scores", np.float32([9, 3, 2]))
        job = counter(ws).start(steps=4, evaluate=lambda: data["scores"][ws["n"]], keep_best=True)
        assert "the evaluation after step 3" in str(eventually(lambda: job.error))
        server.kill()
        server.start()
        with pytest.raises(ob.PermissionDeniedError, match="only ada"):
            server.connect("bob").workspace("ada/fit").job(job.id).resume()
        data, ws = map(server.connect("ada").workspace, ("data", "fit"))
        data.feed("scores", np.float32([9, 3, 2, 1, 4]))
        job = ws.job(job.id).resume().wait()
        assert [x[2:] for x in job.history()] == [(1, 3), (2, 2), (3, 1), (4, 4)]
        assert job.best == (3, 1, *(checkpoint.name for checkpoint in ws.checkpoints()))
