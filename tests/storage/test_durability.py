"""Saving, checkpoints and damage, as users of a real server meet them."""

import concurrent.futures
import contextlib
import datetime
import resource
import subprocess
import sys
import time

import numpy as np
import pytest

import outboard as ob
from outboard.durability import recover
from outboard_protocol.v1 import snapshots_pb2
from outboard_protocol.v1.snapshots_pb2_grpc import SnapshotsStub
from outboard_server.state.storage.files import hashed_name
from support.servers import TESTS, TeamServer


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    with TeamServer(tmp_path_factory.mktemp("data")) as server:
        yield server


def folder_of(team, path):
    return team.data / "workspaces" / hashed_name(path)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_checkpoint_brings_back_blobs_functions_and_random_streams(team):
    ws = team.connect("ada").workspace("rewind")
    ws.feed("w", np.zeros(4, np.float32))

    @ws.function
    def step():
        ws["w"] = ws["w"] + ob.random.normal((4,)) + ob.random.uniform((4,), seed=1)
        return ws["w"]

    step()
    step.save("step")
    ws.checkpoint("one")
    expected = step()
    ws.delete_function("step")
    ws.feed("later", 1)
    for _ in range(2):
        ws.restore("one")
        assert (list(ws.blobs()), ws.functions()) == (["w"], ["step"])
        np.testing.assert_array_equal(step(), expected)


def test_a_blob_that_was_loaded_and_then_changed_in_a_run_is_saved_again(tmp_path):
    with TeamServer(tmp_path) as server:
        ws = server.connect("ada").workspace("w")
        ws.feed("count", 0)

        @ws.function
        def increment():
            ws["count"] += 1

        for count in (2, 4, 6):
            increment()
            increment()
            ws.save()
            server.kill()
            server.start()
            assert ws.fetch("count") == count


def test_checkpoints_are_listed_replaced_only_on_request_and_deleted(team):
    ws = team.connect("ada").workspace("names")
    for value, name in enumerate(["best", "Best"]):
        ws.feed("x", value)
        ws.checkpoint(name)
    ws.feed("x", 2)
    with pytest.raises(ob.InvalidArgumentError, match="there is a checkpoint 'best' already"):
        ws.checkpoint("best")
    ws.checkpoint("Best", replace=True)
    first, second = ws.checkpoints()
    assert (first.name, second.name) == ("best", "Best")
    assert 0 < (datetime.datetime.now(datetime.UTC) - first.created).total_seconds() < 300
    for name, value in [("best", 0), ("Best", 2)]:
        ws.restore(name)
        assert ws.fetch("x") == value
    ws.delete_checkpoint("Best")
    for method in ws.restore, ws.delete_checkpoint:
        with pytest.raises(ob.CheckpointNotFoundError, match="did you mean 'best'"):
            method("Best")
    with pytest.raises(ob.InvalidArgumentError, match="cannot be empty"):
        ws.checkpoint("")
    with pytest.raises(ob.TracingError, match=r"ws\.save would happen only once"):
        ws.function(lambda: ws.save())()


def test_a_retried_checkpoint_succeeds_and_changes_nothing(team):
    ws = team.connect("ada").workspace("retry")
    request = snapshots_pb2.CreateCheckpointRequest(name="c", id="same")
    for value in 1, 2:
        ws.feed("x", value)
        ws._remote.call(SnapshotsStub, "CreateCheckpoint", request)
    ws.restore("c")
    assert ws.fetch("x") == 1


def test_a_reader_may_list_checkpoints_but_not_change_them(team):
    bo, ws = team.connect("bo"), team.connect("ada").workspace("shown")
    ws.checkpoint("before sharing")
    ws.share("bo")
    ws.restore("before sharing")  # which leaves grants alone
    seen = bo.workspace("ada/shown")
    assert seen.checkpoints() == ws.checkpoints()
    for method in seen.checkpoint, seen.restore, seen.delete_checkpoint, lambda _: seen.save():
        with pytest.raises(ob.PermissionDeniedError):
            method("before sharing")


def test_checkpoints_count_towards_the_disk_quota_and_saves_are_never_refused(team):
    team.token("small", disk_quota=250_000)
    ws = team.connect("small").workspace("w")
    ws.feed("x", np.zeros(100_000, np.uint8))
    ws.checkpoint("a")
    ws.checkpoint("the same files")
    ws.feed("x", np.ones(100_000, np.uint8))
    with pytest.raises(ob.QuotaError, match=r"the checkpoint needs .* small's disk quota"):
        ws.checkpoint("b")
    ws.save()
    ws.delete_checkpoint("the same files")
    ws.checkpoint("a", replace=True)
    assert [checkpoint.name for checkpoint in ws.checkpoints()] == ["a"]


def test_without_a_data_folder_saving_is_an_error(ws):
    for method in ws.save, ws.checkpoints, lambda: ws.checkpoint("a"), lambda: ws.restore("a"):
        with pytest.raises(ob.StorageError, match="has no data folder"):
            method()


def test_a_second_server_cannot_open_the_folder(team):
    command = [sys.executable, "-m", "outboard", "serve", "--device", "cpu"]
    command += ["--listen", "127.0.0.1:0", "--data", team.data]
    second = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert second.returncode != 0
    assert "another server is using the data folder" in second.stderr


def test_sigterm_saves_even_a_workspace_that_is_in_an_endless_run(team):
    client = team.connect("ada", reconnect=0)
    ws = client.workspace("endless")
    ws.feed("x", 5.0)
    forever = ws.function(lambda: ob.while_loop(lambda x: x > 0, lambda x: x * 1, ws["x"]))
    with concurrent.futures.ThreadPoolExecutor() as threads:
        run = threads.submit(forever)
        time.sleep(0.5)
        assert team.stop() == 0
        assert isinstance(run.exception(), ob.Error)
    team.start()
    assert team.connect("ada").workspace("endless").fetch("x") == 5


def test_an_endless_run_does_not_keep_earlier_changes_from_the_disk(team):
    ws = team.connect("ada", reconnect=0).workspace("spinning")
    ws.feed("x", 5.0)

    @ws.function
    def forever():
        ws["x"] += 1
        ob.while_loop(lambda x: x > 0, lambda x: x * 1, ws["x"])

    with concurrent.futures.ThreadPoolExecutor() as threads:
        run = threads.submit(forever)
        time.sleep(0.5)
        ws.save()
        assert not run.done()
        team.kill()
    team.start()
    assert team.connect("ada").workspace("spinning").fetch("x") == 5


def test_damage_is_reported_kept_and_mended_while_other_workspaces_go_on(team):
    team.token("bo")
    client = team.connect("eve")
    for name in "fine", "flipped", "headless", "newer", "forgetful":
        ws = client.workspace(name)
        ws.share("bo")
        ws.feed("x", 1)
        ws.checkpoint("good")
        kept = set(folder_of(team, f"eve/{name}").iterdir())
        ws.feed("x", 2)
        ws.save()
        if name == "flipped":
            (flipped,) = set(folder_of(team, f"eve/{name}").iterdir()) - kept
    team.kill()
    flipped.write_bytes(flipped.read_bytes()[:-1] + b"\x01")
    (folder_of(team, "eve/headless") / "snapshot").unlink()
    (folder_of(team, "eve/newer") / "snapshot").write_text("outboard-snapshot 999 who knows\n")
    next(folder_of(team, "eve/forgetful").glob("*.checkpoint")).write_text("")
    causes = {
        "flipped": f"{flipped.name} does not match its checksum.* backup.*'good'",
        "headless": "snapshot is missing",
        "newer": "newer release.* snapshot format 999",
    }
    before = {name: contents(folder_of(team, f"eve/{name}")) for name in causes}
    team.start()

    assert client.workspace("fine").fetch("x") == 2
    assert set(causes) < set(client.workspaces())
    for name, cause in causes.items():
        with pytest.raises(ob.StorageError, match=cause):
            client.workspace(name)
    with pytest.raises(ob.StorageError, match="newer release"):
        recover(client, "newer", "good")
    with pytest.raises(ob.PermissionDeniedError):
        recover(team.connect("bo"), "eve/flipped", "good")
    assert {name: contents(folder_of(team, f"eve/{name}")) for name in causes} == before

    with pytest.warns(RuntimeWarning, match="a checkpoint cannot be read"):
        assert ws.checkpoints() == []
    with pytest.raises(ob.StorageError, match="the checkpoint 'good' cannot be restored"):
        ws.restore("good")
    assert ws.fetch("x") == 2

    for name, grants in [("flipped", {"bo": "read"}), ("headless", {})]:
        mended = recover(client, name, "good")
        assert (mended.fetch("x"), mended.grants()) == (1, grants)
    client.delete_workspace("newer")
    assert client.workspace("newer").blobs() == {}
    for name in causes:
        (aside,) = (team.data / "damaged").glob(hashed_name(f"eve/{name}") + "-*")
        assert contents(aside) == before[name]


def test_a_full_disk_keeps_the_last_snapshot_and_leaves_no_litter(tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    with TeamServer(tmp_path, preexec_fn=limit_files, stderr=subprocess.PIPE) as full:
        client = full.connect("ada")
        ws = client.workspace("w")
        ws.feed("small", 1)
        ws.save()
        before = contents(folder_of(full, "ada/w"))
        ws.feed("large", np.ones(2 << 20, np.uint8))
        for method in ws.save, lambda: ws.checkpoint("c"), lambda: ws.fork("f"):
            with pytest.raises(ob.StorageError, match="File too large"):
                method()
        assert list(tmp_path.glob("workspaces/*")) == [folder_of(full, "ada/w")]
        assert contents(folder_of(full, "ada/w")) == before
        assert (client.workspaces(), ws.fetch("large").all()) == (["w"], True)

        ws.delete("large")
        ws.save()
        ws.feed("large", np.ones(2 << 20, np.uint8))
        assert full.stop() != 0
        with contextlib.closing(full.process.stderr) as log:
            assert "stopped with unsaved changes" in log.read()


def test_a_few_kills_tear_and_lose_nothing():
    command = [sys.executable, TESTS / "soak/kills.py", "--kills", "3"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
