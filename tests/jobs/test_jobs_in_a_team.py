import numpy as np
import pytest

import outboard as ob
from soak import interrupted_job
from support.jobs import FOREVER, counter, eventually
from support.servers import TeamServer


def test_a_killed_job_ends_with_the_same_bits_as_an_unbroken_one(tmp_path):
    hits, _ = interrupted_job.soak(tmp_path, kills=2, steps=500)
    assert hits


def test_restarts_resume_running_jobs_and_no_others(tmp_path):
    with TeamServer(tmp_path) as server:
        client = server.connect("ada")
        ws, other = client.workspace("a"), client.workspace("b")
        running, count = counter(ws).start(steps=10**6), counter(other)
        done, cancelled = count.start(steps=3).wait(), count.start(**FOREVER)
        cancelled.cancel()
        server.kill()
        server.start()
        assert [job.status for job in other.jobs()] == ["done", "cancelled"]
        assert done.results() == [1, 2, 3]
        assert other.fetch("n") == 3 + cancelled.steps_done

        before = eventually(lambda: running.steps_done)
        assert server.stop() == 0
        server.start()
        assert running.steps_done >= before
        eventually(lambda: running.steps_done > before + 50)
        running.cancel()
        assert running.results() == list(range(1, ws.fetch("n") + 1))


def test_a_damaged_workspace_does_not_stop_the_jobs_of_others(tmp_path):
    with TeamServer(tmp_path) as server:
        client = server.connect("ada")
        counter(client.workspace("a")).start(**FOREVER)
        files_of_a = list(tmp_path.rglob("*.safetensors"))
        job = counter(client.workspace("b")).start(**FOREVER)
        server.kill()
        for file in files_of_a:
            file.write_bytes(b"damaged")
        server.start()
        eventually(lambda: job.steps_done > 10)
        with pytest.raises(ob.StorageError):
            client.workspace("a")


def test_readers_watch_and_writers_control(team):
    team.token("bob")
    ws = team.connect("ada").workspace("shared")
    job = counter(ws).start(**FOREVER)
    ws.share("bob", "read")
    as_bob = team.connect("bob").workspace("ada/shared")
    (seen,) = as_bob.jobs()
    assert (seen.user, seen.status, seen.results()) == ("ada", "running", [])
    for call in (seen.cancel, seen.delete, lambda: as_bob.function(lambda: 1).start(steps=1)):
        with pytest.raises(ob.PermissionDeniedError):
            call()
    ws.share("bob", "write")
    seen.cancel()
    assert "cancelled by bob" in str(job.error)


def test_a_job_ends_with_its_starters_right_to_write(team):
    team.token("bob")
    ws = team.connect("ada").workspace("lent")
    ws.share("bob", "write")
    job = counter(team.connect("bob").workspace("ada/lent")).start(**FOREVER)
    ws.share("bob", "read")
    with pytest.raises(ob.PermissionDeniedError, match="bob may no longer write"):
        job.wait(30)


def test_a_job_outlives_a_token_but_not_its_user(team):
    team.token("leaver")
    ws = team.connect("ada").workspace("left")
    ws.share("leaver", "write")
    job = ws.job(counter(team.connect("leaver").workspace("ada/left")).start(**FOREVER).id)
    with team.users() as users:
        users.rotate("leaver")
        before = job.steps_done
        eventually(lambda: job.steps_done > before + 10)
        users.remove("leaver")
    with pytest.raises(ob.PermissionDeniedError, match="leaver has been removed"):
        job.wait(30)


def test_results_count_against_the_quota_until_the_job_is_deleted(team):
    team.token("small", memory_quota=4 << 20)
    ws = team.connect("small").workspace("full")
    ws.feed("x", np.ones(20_000, np.float32))
    with pytest.raises(ob.QuotaError, match="keeps 100 results"):
        ws.function(lambda: ws["x"]).start(steps=100)

    job = ws.function(lambda: ws["x"][ws["x"] > 0]).start(steps=100)  # of a size not yet known
    with pytest.raises(ob.QuotaError):
        job.wait()
    assert 20 < len(job.results()) == job.steps_done < 53
    with pytest.raises(ob.QuotaError):
        ws.feed("y", np.ones(2 << 20, np.uint8))
    job.delete()
    ws.feed("y", np.ones(2 << 20, np.uint8))


def test_a_start_that_is_sent_again_makes_one_job(team, monkeypatch):
    ws = team.connect("ada").workspace("retried")
    count, channel = counter(ws), ws._remote.connection.channel
    monkeypatch.setattr(channel, "retrying", lambda attempt: [attempt(), attempt()][1])
    count.start(steps=5).wait()
    assert (len(ws.jobs()), ws.fetch("n")) == (1, 5)
