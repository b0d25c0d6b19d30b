"""Many workspaces on one event loop: when they are saved, and what may happen at once."""

import asyncio
import contextlib
import functools
import random
import threading

import numpy as np
import pytest

import outboard as ob
from outboard_server.box import Box, Settings
from outboard_server.execution.opening import open_devices
from outboard_server.quotas.accounts import Caller, current_caller
from outboard_server.state import catalogue
from outboard_server.state.contents import Image, JobRecord
from outboard_server.storage import files, schedule, tensor_files
from outboard_server.storage.folder import Folder


def on_a_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


@contextlib.asynccontextmanager
async def started(data, **settings):
    box = Box(open_devices("cpu")[0], Settings(data, **settings))
    current_caller.set(Caller(box.accounts.of("ada")))
    async with box.workspaces.running():
        yield box


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setattr(schedule, "TICK_SECONDS", 0.01)
    monkeypatch.setattr(schedule, "DELAY_SECONDS", 0.02)


async def fed(box, name, value=1, size=1):
    workspace = await box.workspaces.create("ada", name, Image())
    array = np.full(size, value, np.uint8)
    await box.workers.in_order(workspace, lambda: workspace.feed("x", array))
    return workspace


async def value_of(box, name):
    await box.workspaces.load("ada", name)
    return box.workspaces.find("ada", name).fetch("x")[0]


def is_saved(data, name):
    return (
        b'"blob/x"'
        in (data / "workspaces" / files.disguise(f"ada/{name}") / "snapshot").read_bytes()
    )


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


@on_a_loop
async def test_an_endless_run_holds_up_neither_others_saves_nor_the_end(
    tmp_path, hurried, monkeypatch
):
    monkeypatch.setattr(catalogue, "_UNWINDING_SECONDS", 1)
    released = threading.Event()

    async def serve():
        async with started(tmp_path) as box:
            stuck = await box.workspaces.create("ada", "stuck", Image())
            stuck.note_change()
            run = asyncio.create_task(box.workers.in_order(stuck, lambda: released.wait(60)))
            await fed(box, "early")
            await until(lambda: is_saved(tmp_path, "early"))
            run.cancel()
            await fed(box, "late")

    with pytest.raises(ob.StorageError, match=r"unsaved changes in 1 .* 'ada/stuck' does not end"):
        await serve()
    released.set()
    assert is_saved(tmp_path, "late")


@on_a_loop
async def test_a_failed_background_save_is_logged_and_tried_again(
    tmp_path, hurried, monkeypatch, caplog
):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    async with started(tmp_path) as box:
        with monkeypatch.context() as patch:
            patch.setattr(tensor_files, "write", refuse)
            await fed(box, "a")
            await until(lambda: "No space left" in caplog.text)
        await until(lambda: is_saved(tmp_path, "a"))


@on_a_loop
async def test_calls_for_one_name_may_race_and_be_cancelled(tmp_path, hurried):
    chance = random.Random(0)

    async def meddle(box):
        async def save():
            await box.workspaces.save(await fed(box, "a", chance.randrange(256)))

        load, delete = box.workspaces.load, box.workspaces.delete
        for _ in range(40):
            act = chance.choice([save, save, lambda: load("ada", "a"), lambda: delete("ada", "a")])
            with contextlib.suppress(ob.WorkspaceNotFoundError, TimeoutError):
                await asyncio.wait_for(act(), chance.choice([0.001, 30]))

    for last in range(3):
        async with started(tmp_path) as box:
            assert last == 0 or await value_of(box, "a") == last - 1
            await asyncio.gather(*(meddle(box) for _ in range(6)))
            await box.workspaces.load("ada", "a")
            with contextlib.suppress(ob.WorkspaceNotFoundError):  # after any that are under way
                await box.workspaces.delete("ada", "a")
            workspace = await fed(box, "a", last)
            assert box.accounts.of("ada").disk.used == workspace.nbytes
        assert len(list((tmp_path / "workspaces").iterdir())) == 1


@on_a_loop
async def test_workspaces_are_known_and_charged_before_they_load_and_load_once(
    tmp_path, monkeypatch
):
    async with started(tmp_path) as box:
        await fed(box, "idle", size=50_000)
        busy = await fed(box, "busy")
        busy.grants["bo"], busy.jobs["j"] = "write", JobRecord(b"running", ())
        busy.named_device = "cuda:7"
        charged = box.accounts.of("ada").disk.used

    loads, load = [], Folder.load
    monkeypatch.setattr(Folder, "load", lambda folder: loads.append(folder) or load(folder))
    async with started(tmp_path) as box:
        account, workspaces = box.accounts.of("ada"), box.workspaces
        assert workspaces.grants() == {("ada", "idle"): {}, ("ada", "busy"): {"bo": "write"}}
        assert workspaces.with_unfinished_jobs() == [("ada", "busy")]
        assert (workspaces.loaded(), account.disk.used, account.memory.used) == ([], charged, 0)
        await asyncio.gather(*(value_of(box, name) for name in ["idle", "busy"] * 5))
        assert (len(loads), account.disk.used, account.memory.used) == (2, charged, charged)
        assert workspaces.find("ada", "busy").home.name == "cpu"


@on_a_loop
async def test_loading_stops_once_the_memory_quota_is_used_up_but_deleting_does_not(tmp_path):
    async with started(tmp_path) as box:
        for name in "abc":
            await fed(box, name, size=50_000)
    async with started(tmp_path, memory_quota=40_000) as box:
        assert await value_of(box, "a") == 1
        with pytest.raises(ob.QuotaError, match="loading the workspace 'b'"):
            await value_of(box, "b")
        await box.workspaces.delete("ada", "c")
        await box.workspaces.delete("ada", "a")
        assert await value_of(box, "b") == 1


@on_a_loop
async def test_a_fork_links_its_origins_files_and_outlives_it(tmp_path):
    async with started(tmp_path) as box:
        await box.workspaces.save(origin := await fed(box, "origin", 7))
        await box.workspaces.create("ada", "fork", Image(origin.capture().contents))
        first, second = tmp_path.glob("workspaces/*/*.safetensors")
        assert first.samefile(second)
        await box.workspaces.delete("ada", "origin")
    async with started(tmp_path) as box:
        assert await value_of(box, "fork") == 7


@on_a_loop
async def test_names_never_become_paths_and_files_are_private(tmp_path):
    names = ["..", ".", "a", "A", "con", "é", "e\u0301", "\\..\\x", "😀" * 128]
    async with started(tmp_path) as box:
        for value, name in enumerate(names):
            workspace = await fed(box, name, value)
            await box.workspaces.keeper_of(workspace).checkpoint(workspace, f"../{name}", "", False)
    for path in tmp_path.rglob("*"):
        assert set(path.name) <= set("0123456789abcdefghijklmnopqrstuvwxyz.")
        assert path.stat().st_mode & 0o777 == (0o700 if path.is_dir() else 0o600)
    async with started(tmp_path) as box:
        assert [await value_of(box, name) for name in names] == list(range(len(names)))


@on_a_loop
async def test_leftovers_are_cleared_but_not_what_someone_else_put_there(tmp_path):
    async with started(tmp_path) as box:
        await fed(box, "a")
    (folder,) = (tmp_path / "workspaces").iterdir()
    theirs = [folder / "mine.safetensors", folder.with_suffix(".bak") / "snapshot"]
    ours = [folder / f"{'0' * 24}.safetensors", folder.with_name(f"{'0' * 16}.tmp") / "name"]
    for path in theirs + ours:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    async with started(tmp_path):
        assert [path.exists() for path in theirs + ours] == [True, True, False, False]


@on_a_loop
async def test_a_workspace_that_has_lost_even_its_name_is_not_opened_as_empty(tmp_path):
    async with started(tmp_path) as box:
        await fed(box, "a")
    for path in tmp_path.glob("workspaces/*/*"):
        path.write_bytes(b"\xff")
    async with started(tmp_path) as box:
        with pytest.raises(ob.StorageError, match="'ada/a' is damaged"):
            await box.workspaces.create("ada", "a", Image())
