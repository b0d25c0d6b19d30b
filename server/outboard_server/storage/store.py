"""The workspaces' part of the data folder, in which a workspace appears and vanishes whole."""

import contextlib
import logging
import re
import secrets
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock

from outboard.errors import StorageError
from outboard_server.state.contents import Image
from outboard_server.storage import files
from outboard_server.storage.folder import LABEL, Folder

logger = logging.getLogger("outboard")

_WORKSPACE = re.compile(r"[0-9a-f]{32}")
_TRANSIENT = re.compile(r"[0-9a-f]{16}\.tmp")  # being created or deleted


class Store:
    """Methods block. Those for different workspaces may overlap."""

    def __init__(self, data: Path) -> None:
        self._data = data
        self._workspaces = data / "workspaces"
        self._damaged = data / "damaged"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system releases the lock however the process ends."""
        lock = filelock.FileLock(self._data / "server.lock", mode=0o600)
        with files.failing_to(f"use the data folder {self._data}"):
            try:
                lock.acquire(blocking=False)
            except filelock.Timeout:
                raise StorageError(
                    f"another server is using the data folder {self._data}"
                ) from None
        try:
            yield
        finally:
            lock.release()

    def survey(self) -> Iterator[tuple[str | None, Folder]]:
        """Each workspace's "owner/name", unless damage hides even that, and its folder."""
        self._make(self._workspaces)
        for path in list(self._workspaces.iterdir()):
            if _TRANSIENT.fullmatch(path.name):
                shutil.rmtree(path, ignore_errors=True)
            elif _WORKSPACE.fullmatch(path.name):
                folder = Folder(path)
                yield _identify(folder), folder

    def create(self, path: str, image: Image, nbytes: int, relatives: Sequence[Folder]) -> Folder:
        folder = Folder(draft := self._transient())
        try:
            draft.mkdir(0o700)
            with files.creating(draft / LABEL) as label:
                label.write(path.encode())
            folder.save(path, image, nbytes, relatives)
            folder.path = draft.rename(self._workspaces / files.disguise(path))
            files.sync(self._workspaces)
        except BaseException:
            shutil.rmtree(folder.path, ignore_errors=True)
            raise
        return folder

    def delete(self, folder: Folder) -> None:
        doomed = folder.path.rename(self._transient())
        files.sync(self._workspaces)
        shutil.rmtree(doomed, ignore_errors=True)

    def move_aside(self, folder: Folder) -> None:
        """Delete a workspace that cannot be read, but leave its files to the operator."""
        folder.path.rename(self._place_aside(folder))
        files.sync(self._damaged)
        files.sync(self._workspaces)

    def copy_aside(self, folder: Folder) -> None:
        """Keep a damaged snapshot that is about to be replaced."""
        draft = self._transient()
        try:
            shutil.copytree(folder.path, draft)
            for path in (*draft.iterdir(), draft):
                files.sync(path)
            draft.rename(self._place_aside(folder))
            files.sync(self._damaged)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _place_aside(self, folder: Folder) -> Path:
        self._make(self._damaged)
        when = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        path = self._damaged / f"{folder.path.name}-{when}-{secrets.token_hex(2)}"
        logger.warning("keeping the files of a workspace that cannot be read in %s", path)
        return path

    def _transient(self) -> Path:
        return self._workspaces / f"{secrets.token_hex(8)}.tmp"

    def _make(self, path: Path) -> None:
        path.mkdir(0o700, exist_ok=True)
        files.sync(self._data)


def _identify(folder: Folder) -> str | None:
    names = []
    with contextlib.suppress(OSError, ValueError):
        names.append((folder.path / LABEL).read_text("utf-8"))
    try:
        names.append(folder.survey()[0].get("workspace", ""))
    except files.Unreadable as problem:
        logger.error("a workspace cannot be read, and is left as it is: %s", problem)
    for checkpoint in folder.checkpoints.values():
        if checkpoint.problem:
            logger.error("a checkpoint cannot be read, and is kept: %s", checkpoint.problem)
    return next((name for name in names if files.disguise(name) == folder.path.name), None)
