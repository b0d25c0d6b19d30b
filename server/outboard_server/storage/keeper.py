"""Keeps one workspace on disk: what the event loop asks of its folder, in a safe order."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from outboard.errors import Error, StorageError, WorkspaceNotFoundError, quoted
from outboard_server.quotas.accounts import Account
from outboard_server.scheduling.workers import Workers
from outboard_server.state.contents import Contents, Image
from outboard_server.state.workspace import Workspace
from outboard_server.storage import files
from outboard_server.storage.folder import Checkpoint, Folder
from outboard_server.storage.schedule import Schedule
from outboard_server.storage.store import Store

logger = logging.getLogger("outboard")

_Result = TypeVar("_Result")


class Keeper:
    """A thread cannot be cancelled, so neither may these coroutines be: callers shield them."""

    def __init__(
        self,
        owner: Account,
        name: str,
        folder: Folder,
        store: Store,
        workers: Workers,
        share: asyncio.Semaphore,
    ) -> None:
        """`share` bounds the threads that all of the owner's workspaces take for the disk."""
        self.folder = folder
        self.schedule = Schedule(0)
        self.problem: StorageError | None = None  # why it could not be loaded
        self._owner, self._name = owner, name
        self._store, self._workers, self._share = store, workers, share
        self._is_deleted = False
        self._unloaded = owner.disk.charge(folder.summary.nbytes)
        # In full, since the snapshot may stop sharing their files, and a save is never refused.
        self._checkpoints = owner.disk.charge(folder.checkpoint_bytes)
        self._using_folder = asyncio.Lock()
        # Held from a capture until it is written. A capture may wait for a long kernel, which
        # must not stop anyone from using the folder, least of all to delete it.
        self._saving = asyncio.Lock()

    def hand_over(self, workspace: Workspace) -> None:
        """A loaded workspace charges its own bytes."""
        self._unloaded.resize(0)
        self.problem, self.schedule = None, Schedule(workspace.history.revision)

    async def load(self) -> Image | None:
        """None, with a `problem`, if it cannot be read. The next call tries again."""
        try:
            return await self._use_folder("load", self.folder.load)
        except files.Unreadable as cause:
            problem = self._explain(cause)
            if str(problem) != str(self.problem):
                logger.error("%s", problem)
            self.problem = problem
            return None

    async def save(self, workspace: Workspace) -> None:
        async with self._saving:
            await self._save(workspace)

    async def checkpoint(
        self, workspace: Workspace, name: str, request: str, replace: bool
    ) -> None:
        def admit(growth: int) -> None:
            self._checkpoints.resize(self._checkpoints.nbytes + growth, "the checkpoint")

        async with self._saving:
            image, nbytes = await self._save(workspace)
            wanted = Checkpoint({}, name, nbytes=nbytes, request=request)
            await self._use_folder(
                "write a checkpoint of",
                lambda: self.folder.add_checkpoint(wanted, image, replace, admit),
            )

    async def read_checkpoint(self, name: str) -> Contents:
        with _blaming_checkpoint(name):
            image = await self._use_folder("restore", lambda: self.folder.load_checkpoint(name))
        return image.contents

    async def delete_checkpoint(self, name: str) -> None:
        await self._use_folder("change", lambda: self.folder.delete_checkpoint(name))

    async def recover(self, name: str) -> Image:
        """Replace a snapshot that cannot be read with a checkpoint."""

        def recover() -> Image:
            try:
                self.folder.survey()
            except files.TooNew as cause:
                raise self._explain(cause) from None
            except files.Unreadable:
                pass
            image = self.folder.load_checkpoint(name)
            image.grants = self.folder.summary.grants
            image.history.advance()
            self._store.copy_aside(self.folder)
            self.folder.save(self._path, image, self.folder.find_checkpoint(name).nbytes)
            return image

        with _blaming_checkpoint(name):
            return await self._use_folder("restore", recover)

    async def delete(self) -> None:
        def delete() -> None:
            (self._store.move_aside if self.problem else self._store.delete)(self.folder)
            self._is_deleted = True

        await self._use_folder("delete", delete)
        self._unloaded.resize(0)

    async def close(self) -> None:
        """Wait for the folder's last user, and let no other in."""
        await self._using_folder.acquire()

    @property
    def _path(self) -> str:
        return f"{self._owner.user}/{self._name}"

    async def _save(self, workspace: Workspace) -> tuple[Image, int]:
        def write() -> float:
            started = time.monotonic()
            self.folder.save(self._path, image, nbytes)
            return started

        try:
            image, nbytes = await self._workers.between_changes(
                workspace, lambda: (workspace.capture(), workspace.nbytes)
            )
            started = await self._use_folder("save", write)
        except Exception as error:
            self.schedule.note_failure(time.monotonic())
            if not self._is_deleted:
                details = None if isinstance(error, Error) else error
                logger.error("%s keeps its last snapshot: %s", self._path, error, exc_info=details)
            raise
        self.schedule.note_save(image.history.revision, started, time.monotonic())
        return image, nbytes

    async def _use_folder(self, verb: str, work: Callable[[], _Result]) -> _Result:
        async with self._using_folder, self._share:
            if self._is_deleted:
                raise WorkspaceNotFoundError(f"the workspace {quoted(self._name)} has been deleted")
            try:
                with files.failing_to(f"{verb} the workspace {quoted(self._name)}"):
                    return await self._workers.start(work)
            finally:
                self._checkpoints.resize(0 if self._is_deleted else self.folder.checkpoint_bytes)

    def _explain(self, cause: files.Unreadable) -> StorageError:
        subject = f"the workspace {quoted(self._path)}"
        if isinstance(cause, files.TooNew):
            return StorageError(
                f"{subject} was saved by a newer release of Outboard: {cause}. It is untouched; "
                "upgrade the server to open it"
            )
        by_age = sorted(self.folder.checkpoints.values(), key=lambda each: -each.created)
        names = ", ".join([quoted(each.name) for each in by_age if not each.problem][:5])
        return StorageError(
            f"{subject} is damaged: in the server's data folder, {cause}. Its files are kept. "
            "Have the operator put back its folder from a backup, "
            + (f"or use outboard.durability.recover with a checkpoint ({names}), " if names else "")
            + "or delete it"
        )


@contextlib.contextmanager
def _blaming_checkpoint(name: str) -> Iterator[None]:
    try:
        yield
    except files.Unreadable as cause:
        raise StorageError(
            f"the checkpoint {quoted(name)} cannot be restored: in the server's data folder, "
            f"{cause}. Nothing has changed; try another checkpoint, or a backup"
        ) from None
