"""Many workspaces on one event loop: when they are saved, and what may happen at once."""

import asyncio
import contextlib
import functools
import random
import threading

import numpy as np
import pytest

import outboard as ob
from outboard_server.execution.opening import open_devices
from outboard_server.execution.scheduling.callers import Caller
from outboard_server.state.changes import Change
from outboard_server.state.contents import Image, JobRecord
from outboard_server.state.runtime import Runtime, Settings
from outboard_server.state.storage import files, schedule, tensor_files
from outboard_server.state.storage.folder import Folder


def on_a_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


@contextlib.asynccontextmanager
async def started(data, **settings):
    runtime = Runtime(open_devices("cpu")[0], Settings(data, **settings))
    with Caller(runtime.accounts.of("ada")):
        async with runtime.workspaces.running():
            yield runtime


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setattr(schedule, "TICK_SECONDS", 0.01)
    monkeypatch.setattr(schedule, "DELAY_SECONDS", 0.02)


async def fed(runtime, name, value=1, size=1):
    workspace = await runtime.workspaces.create("ada", name, Image())
    array = np.full(size, value, np.uint8)

    def feed():
        return runtime.workers.in_order(workspace, lambda: workspace.feed("x", array))

    await runtime.memory.using(workspace, "change", feed)
    return workspace


async def value_of(runtime, name, purpose="read"):
    async def look():
        return workspace.blob("x").read()[0]

    workspace = runtime.workspaces.find("ada", name)
    return await runtime.memory.using(workspace, purpose, look)


async def delete(runtime, name):
    await runtime.workspaces.delete(runtime.workspaces.find("ada", name))


def is_saved(data, name):
    return (
        b'"blob/x"'
        in (data / "workspaces" / files.hashed_name(f"ada/{name}") / "snapshot").read_bytes()
    )


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


@on_a_loop
async def test_an_endless_run_holds_up_neither_a_save_nor_the_end(tmp_path, hurried, monkeypatch):
    released = threading.Event()
    async with started(tmp_path) as runtime:
        stuck = await fed(runtime, "stuck")
        run = asyncio.create_task(runtime.workers.in_order(stuck, lambda: released.wait(60)))
        await until(lambda: is_saved(tmp_path, "stuck"))
        monkeypatch.setattr(schedule, "DELAY_SECONDS", 60)
        stuck.apply(Change(blobs={"x": None}))
    assert not run.done()
    assert not is_saved(tmp_path, "stuck")
    released.set()


@on_a_loop
async def test_a_snapshot_that_is_put_back_under_a_loaded_workspace_is_replaced(tmp_path, hurried):
    async with started(tmp_path) as runtime:
        await runtime.workspaces.create("ada", "a", Image())
        (snapshot,) = tmp_path.glob("workspaces/*/snapshot")
        older = snapshot.read_bytes()
        await runtime.workspaces.writer(await fed(runtime, "a")).save()
        snapshot.write_bytes(older)
        await until(lambda: is_saved(tmp_path, "a"))


@on_a_loop
async def test_a_failed_background_save_is_logged_and_tried_again(
    tmp_path, hurried, monkeypatch, caplog
):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    async with started(tmp_path) as runtime:
        with monkeypatch.context() as patch:
            patch.setattr(tensor_files, "write", refuse)
            await fed(runtime, "a")
            await until(lambda: "No space left" in caplog.text)
        await until(lambda: is_saved(tmp_path, "a"))


@on_a_loop
async def test_calls_for_one_name_may_race_and_be_cancelled(tmp_path, hurried):
    chance = random.Random(0)

    async def meddle(runtime):
        async def save():
            await runtime.workspaces.writer(await fed(runtime, "a", chance.randrange(256))).save()

        for _ in range(40):
            act = chance.choice(
                [save, save, lambda: value_of(runtime, "a"), lambda: delete(runtime, "a")]
            )
            with (
                contextlib.suppress(ob.NotFoundError, TimeoutError),
                Caller(runtime.accounts.of("ada")),
            ):
                await asyncio.wait_for(act(), chance.choice([0.001, 30]))

    for last in range(3):
        async with started(tmp_path) as runtime:
            assert last == 0 or await value_of(runtime, "a") == last - 1
            await asyncio.gather(*(meddle(runtime) for _ in range(6)))
            with contextlib.suppress(ob.WorkspaceNotFoundError):  # after any that are under way
                await delete(runtime, "a")
            workspace = await fed(runtime, "a", last)
            assert runtime.accounts.of("ada").disk.used == workspace.nbytes
        assert len(list((tmp_path / "workspaces").iterdir())) == 1


@on_a_loop
async def test_workspaces_are_known_and_charged_before_they_load_and_load_once(
    tmp_path, monkeypatch
):
    async with started(tmp_path) as runtime:
        await fed(runtime, "idle", size=50_000)
        busy = await fed(runtime, "busy")
        busy.apply(Change(grants={"bo": "write"}, jobs={"j": JobRecord(b"running", ())}))
        busy._image.device = "cuda:7"
        charged = runtime.accounts.of("ada").disk.used

    loads, load = [], Folder.load
    monkeypatch.setattr(Folder, "load", lambda *given: loads.append(given) or load(*given))
    async with started(tmp_path) as runtime:
        account, workspaces = runtime.accounts.of("ada"), runtime.workspaces
        known = {w.name: (w.grants, list(w.jobs)) for w in workspaces.all()}
        assert known == {"idle": ({}, []), "busy": ({"bo": "write"}, ["j"])}
        assert (workspaces.loaded(), account.disk.used, account.memory.used) == ([], charged, 0)
        await asyncio.gather(*(value_of(runtime, name) for name in ["idle", "busy"] * 5))
        assert (len(loads), account.disk.used, account.memory.used) == (2, charged, charged)
        assert workspaces.find("ada", "busy").home.name == "cpu"


@on_a_loop
async def test_workspaces_that_have_outgrown_a_lowered_quota_can_be_read_and_changed(tmp_path):
    async with started(tmp_path) as runtime:
        for name in "abc":
            await fed(runtime, name, size=50_000)
    async with started(tmp_path, memory_quota=40_000) as runtime:
        for name in "abc":
            assert await value_of(runtime, name) == await value_of(runtime, name, "change") == 1
            assert [w.name for w in runtime.workspaces.loaded() if w.is_in_quota] == [name]


@on_a_loop
async def test_a_fork_links_its_origins_files_and_outlives_it(tmp_path):
    async with started(tmp_path) as runtime:
        await runtime.workspaces.writer(origin := await fed(runtime, "origin", 7)).save()
        await runtime.workspaces.create("ada", "fork", Image(origin.contents.copy()))
        first, second = tmp_path.glob("workspaces/*/*.safetensors")
        assert first.samefile(second)
        await delete(runtime, "origin")
    async with started(tmp_path) as runtime:
        assert await value_of(runtime, "fork") == 7


@on_a_loop
async def test_names_never_become_paths_and_files_are_private(tmp_path):
    names = ["..", ".", "a", "A", "con", "é", "e\u0301", "\\..\\x", "😀" * 128]
    async with started(tmp_path) as runtime:
        for value, name in enumerate(names):
            workspace = await fed(runtime, name, value)
            await runtime.workspaces.writer(workspace).checkpoint(f"../{name}", "", False)
    for path in tmp_path.rglob("*"):
        assert set(path.name) <= set("0123456789abcdefghijklmnopqrstuvwxyz.")
        assert path.stat().st_mode & 0o777 == (0o700 if path.is_dir() else 0o600)
    async with started(tmp_path) as runtime:
        assert [await value_of(runtime, name) for name in names] == list(range(len(names)))


@on_a_loop
async def test_leftovers_are_cleared_but_not_what_someone_else_put_there(tmp_path):
    async with started(tmp_path) as runtime:
        await fed(runtime, "a")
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
    async with started(tmp_path) as runtime:
        await fed(runtime, "a")
    for path in tmp_path.glob("workspaces/*/*"):
        path.write_bytes(b"\xff")
    async with started(tmp_path) as runtime:
        with pytest.raises(ob.StorageError, match="'ada/a' is damaged"):
            await fed(runtime, "a")


@on_a_loop
async def test_a_holder_pays_for_a_blob_only_while_a_full_host_has_it_unloaded(tmp_path):
    async with started(tmp_path) as runtime:
        workspace, bob = await fed(runtime, "data", size=1 << 20), runtime.accounts.of("bob")
        blob, host = workspace.blob("x"), runtime.accounts.host
        with Caller(bob):
            leases = [workspace.lease_for_long(blob) for _ in range(3)]
        limit, host.limit = host.limit, 0
        async with asyncio.timeout(30):
            while workspace.is_loaded:
                await asyncio.sleep(0.01)
                await runtime.memory.unload_excess()
        assert bob.memory.used == host.used == 1 << 20

        host.limit = limit
        assert await value_of(runtime, "data") == 1
        assert workspace.blob("x") is blob
        for lease in leases:
            assert (bob.memory.used, host.used) == (0, workspace.nbytes)
            lease.release()
        assert (bob.memory.used, host.used) == (0, workspace.nbytes)
