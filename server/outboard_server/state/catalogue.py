"""A server's workspaces, and the one place that decides which device each lives on."""

import asyncio
import contextlib
import logging
import time
import weakref
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from pathlib import Path
from typing import Any, TypeVar

from outboard.errors import (
    DeviceError,
    QuotaError,
    StorageError,
    WorkspaceNotFoundError,
    quoted,
    suggestion,
)
from outboard_server.execution.device import Device, Devices
from outboard_server.quotas.accounts import Accounts
from outboard_server.scheduling.workers import Workers
from outboard_server.state.contents import Access, Image
from outboard_server.state.workspace import Workspace
from outboard_server.storage import files, schedule
from outboard_server.storage.folder import Folder
from outboard_server.storage.keeper import Keeper
from outboard_server.storage.store import Store

logger = logging.getLogger("outboard")

_Result = TypeVar("_Result")
_Key = tuple[str, str]  # the owner and the name

_DISK_THREADS_PER_USER = 8
_UNWINDING_SECONDS = 20.0  # for a run to notice that the server is stopping


class Workspaces:
    """Used on the event loop only. It checks no permissions."""

    def __init__(
        self, devices: Devices, accounts: Accounts, workers: Workers, data: Path | None
    ) -> None:
        self._devices = devices
        self._accounts = accounts
        self._workers = workers
        self._store = Store(data) if data else None
        self._loaded: dict[_Key, Workspace] = {}
        self._keepers: dict[_Key, Keeper] = {}  # of all on disk, loaded or not
        self._nameless: dict[str, Folder] = {}  # so damaged that only asking for them finds them
        self._locks = weakref.WeakValueDictionary[_Key, asyncio.Lock]()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._shares: defaultdict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_DISK_THREADS_PER_USER)
        )

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Entered before the first call is served, and left after the last has ended."""
        if not (store := self._store):
            yield
            return
        with store.locked():
            with files.failing_to("read its data folder"):
                found = await self._workers.start(lambda: list(store.survey()))
            for path, folder in found:
                if path:
                    owner, _, name = path.rpartition("/")
                    self._keep(owner, name, folder)
                else:
                    self._nameless[folder.path.name] = folder
            saving = asyncio.create_task(self._save_in_background())
            try:
                yield
            finally:
                saving.cancel()
                await self._stop()

    def grants(self) -> dict[_Key, dict[str, Access]]:
        """By the owner and name of every workspace, loaded or not."""
        on_disk = {key: keeper.folder.summary.grants for key, keeper in self._keepers.items()}
        return on_disk | {key: workspace.grants for key, workspace in self._loaded.items()}

    def grants_of(self, owner: str, name: str) -> dict[str, Access] | None:
        """None if there is no such workspace."""
        if workspace := self._loaded.get((owner, name)):
            return workspace.grants
        keeper = self._keeper_if_any(owner, name)
        return keeper.folder.summary.grants if keeper else None

    def with_unfinished_jobs(self) -> list[_Key]:
        """The workspaces to load when the server starts."""
        return [
            key
            for key, keeper in self._keepers.items()
            if any(state.startswith(b"running") for state in keeper.folder.summary.jobs.values())
        ]

    def loaded(self) -> list[Workspace]:
        return list(self._loaded.values())

    async def load(self, owner: str, name: str) -> None:
        """Make `find` work for this workspace, if it exists; or else say why it cannot."""
        if (owner, name) not in self._loaded and self._keeper_if_any(owner, name):
            await self._alone(owner, name, lambda: self._load(owner, name))

    def find(self, owner: str, name: str) -> Workspace:
        if workspace := self._loaded.get((owner, name)):
            return workspace
        if not (keeper := self._keepers.get((owner, name))):
            raise self._missing(owner, name)
        if keeper.problem:
            raise StorageError(str(keeper.problem))
        what = f"loading the workspace {quoted(name)}"
        raise self._accounts.of(owner).memory.refusal(keeper.folder.summary.nbytes, what)

    async def create(self, owner: str, name: str, image: Image) -> Workspace:
        """A new workspace. If there is one of that name, gives that and leaves the image unused."""

        async def create() -> Workspace:
            if self.grants_of(owner, name) is None:
                await self._create(owner, name, image)
            await self._load(owner, name)
            return self.find(owner, name)

        return self._loaded.get((owner, name)) or await self._alone(owner, name, create)

    async def delete(self, owner: str, name: str) -> None:
        """The files of a workspace that cannot be read are only moved aside."""

        async def delete() -> None:
            if self.grants_of(owner, name) is None:
                raise self._missing(owner, name)
            if keeper := self._keepers.get((owner, name)):
                await keeper.delete()
                del self._keepers[owner, name]
            if workspace := self._loaded.pop((owner, name), None):
                workspace.close()

        await self._alone(owner, name, delete)

    async def save(self, workspace: Workspace) -> None:
        """Returns when its changes so far are on disk; or at once, if there is no data folder."""
        if self._store:
            await self.finish(self.keeper_of(workspace).save(workspace))

    async def recover(self, owner: str, name: str, checkpoint: str) -> bool:
        """Load a damaged workspace from a checkpoint. False if it is not damaged after all."""

        async def recover() -> bool:
            if not (keeper := self.keeper(owner, name)).problem:
                return False
            self._open(owner, name, await keeper.recover(checkpoint))
            return True

        return await self._alone(owner, name, recover)

    def keeper(self, owner: str, name: str) -> Keeper:
        if not self._store:
            raise StorageError(
                "this server has no data folder, so nothing outlasts it; start it with --data DIR, "
                "or with embedded(data=DIR)"
            )
        if not (keeper := self._keeper_if_any(owner, name)):
            raise self._missing(owner, name)
        return keeper

    def keeper_of(self, workspace: Workspace) -> Keeper:
        if workspace.is_deleted:  # its name may be another's by now
            raise WorkspaceNotFoundError(f"the workspace {quoted(workspace.name)} has been deleted")
        return self.keeper(workspace.owner.user, workspace.name)

    def finish(self, work: Coroutine[Any, Any, _Result]) -> asyncio.Future[_Result]:
        """Work on the disk goes on to its end, even if whoever waits for it is cancelled."""

        def forget(task: asyncio.Task[_Result]) -> None:
            self._tasks.discard(task)
            if not task.cancelled():
                task.exception()  # counts as seen, in case the caller has gone

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(forget)
        return asyncio.shield(task)

    async def _alone(
        self, owner: str, name: str, work: Callable[[], Awaitable[_Result]]
    ) -> _Result:
        """Whatever decides if a name exists, or is loaded, takes turns."""

        async def in_turn() -> _Result:
            async with lock:
                return await work()

        lock = self._locks.setdefault((owner, name), asyncio.Lock())
        return await self.finish(in_turn())

    async def _load(self, owner: str, name: str) -> None:
        if (owner, name) in self._loaded or not (keeper := self._keepers.get((owner, name))):
            return
        # Any one workspace opens, even past a quota that has been lowered; but then no more do.
        memory = self._accounts.of(owner).memory
        try:
            memory.require(1, "the workspace")
        except QuotaError:
            return
        with memory.charge(keeper.folder.summary.nbytes):
            if image := await keeper.load():
                self._open(owner, name, image)

    def _open(self, owner: str, name: str, image: Image) -> None:
        try:
            home = self._home(image.device)
        except DeviceError as error:
            home = self._home("")
            logger.warning("%s/%s moves to %s: %s", owner, name, home.name, error)
        workspace = Workspace(self._accounts.of(owner), name, self._devices, home, image)
        self._keepers[owner, name].hand_over(workspace)
        self._loaded[owner, name] = workspace

    async def _create(self, owner: str, name: str, image: Image) -> None:
        account = self._accounts.of(owner)
        workspace = Workspace(account, name, self._devices, self._home(image.device), image)
        try:
            for budget in (account.memory, account.disk):
                budget.require(1, "the workspace")
            if store := self._store:
                others = [keeper.folder for keeper in self._keepers.values()]
                first = workspace.path, workspace.capture(), workspace.nbytes
                async with self._shares[owner]:
                    with files.failing_to(f"create the workspace {quoted(name)}"):
                        folder = await self._workers.start(lambda: store.create(*first, others))
                self._keep(owner, name, folder).hand_over(workspace)
        except BaseException:
            workspace.close()
            raise
        self._loaded[owner, name] = workspace

    def _keep(self, owner: str, name: str, folder: Folder) -> Keeper:
        assert self._store
        account, share = self._accounts.of(owner), self._shares[owner]
        keeper = Keeper(account, name, folder, self._store, self._workers, share)
        self._keepers[owner, name] = keeper
        return keeper

    def _keeper_if_any(self, owner: str, name: str) -> Keeper | None:
        if folder := self._nameless.pop(files.disguise(f"{owner}/{name}"), None):
            self._keep(owner, name, folder)
        return self._keepers.get((owner, name))

    def _missing(self, owner: str, name: str) -> WorkspaceNotFoundError:
        hint = suggestion(name, (own for user, own in self.grants() if user == owner))
        return WorkspaceNotFoundError(f"there is no workspace {quoted(name)}{hint}")

    async def _save_in_background(self) -> None:
        under_way: dict[Workspace, asyncio.Future[None]] = {}
        while True:
            await asyncio.sleep(schedule.TICK_SECONDS)
            for workspace in [workspace for workspace, save in under_way.items() if save.done()]:
                under_way.pop(workspace).exception()  # it is in the log, and will be tried again
            for key, workspace in self._loaded.items():
                keeper, revision = self._keepers[key], workspace.history.revision
                if workspace not in under_way and keeper.schedule.is_due(
                    revision, time.monotonic()
                ):
                    under_way[workspace] = self.finish(keeper.save(workspace))

    async def _stop(self) -> None:
        async def save(workspace: Workspace) -> None:
            try:
                async with asyncio.timeout(_UNWINDING_SECONDS):
                    await self._workers.in_order(workspace, lambda: None)
            except TimeoutError:
                raise StorageError(f"a run in {quoted(workspace.path)} does not end") from None
            await self.save(workspace)

        for lock in list(self._locks.values()):
            async with lock:  # what was being created, loaded or deleted
                pass
        outcomes = await asyncio.gather(*map(save, self.loaded()), return_exceptions=True)
        for keeper in list(self._keepers.values()):
            await keeper.close()
        for task in self._tasks:
            task.cancel()
        if failures := [outcome for outcome in outcomes if isinstance(outcome, StorageError)]:
            raise StorageError(
                f"stopped with unsaved changes in {len(failures)} of the workspaces: {failures[0]}"
            )

    def _home(self, named: str) -> Device:
        """The device of that name, or else the emptiest."""

        def load(device: Device) -> int:
            return sum(w.nbytes for w in self._loaded.values() if w.home is device)

        return self._devices.named(named) if named else min(self._devices.homes, key=load)
