"""The SQLite file that holds the users.

An operator may replace the file at any time, and a connection that was open then would go on
using the old one. So each reading and each change opens whichever file has the name now.
"""

import contextlib
import sqlite3
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import TypeVar

from outboard_protocol import disk
from outboard_protocol.errors import StorageError
from outboard_server.state.access.revocations import Revocations
from outboard_server.state.storage import files

_Result = TypeVar("_Result")

_LOG_HEADER_BYTES = 32
_NEEDS_INDEX = ("SQLITE_CANTOPEN", "SQLITE_READONLY")


class UsersFile:
    def __init__(self, data: Path) -> None:
        self.data = data
        self.path = data / "users.sqlite"
        self.revocations = Revocations(data)

    def version(self) -> Hashable:
        """Return a value that changes when the file is changed or replaced, by one system call."""
        return _version_of(self.path, "st_ctime_ns")

    def version_of_the_rest(self) -> Hashable:
        """Return a value that also shows a change outside the file, such as a killed command's."""
        return _version_of(Path(f"{self.path}-wal")), _version_of(self.revocations.folder)

    def read(self, query: Callable[[sqlite3.Connection], _Result]) -> _Result:
        """Query the file as one transaction left it.

        A reader would usually map SQLite's index of the log, and write to it. Then a full disk
        would lock everyone out, and a copy over that index would kill the server with SIGBUS. So
        that way is the last resort, for when a command is at work on the index.
        """
        with self._reporting_errors():
            # SQLite needs to write the index if a killed command has left only the log's header.
            if files.size_of(Path(f"{self.path}-wal")) != _LOG_HEADER_BYTES:
                for _ in range(2):
                    try:
                        return self._read("mode=ro&readonly_shm=1", query)
                    except sqlite3.OperationalError as error:
                        if not getattr(error, "sqlite_errorname", "").startswith(_NEEDS_INDEX):
                            raise
                        _create(Path(f"{self.path}-shm"))  # Each command removes it when it ends.
            return self._read("mode=ro", query)

    @contextlib.contextmanager
    def changing(self) -> Iterator[sqlite3.Connection]:
        """Open a write transaction, whose commit is durable. The file is made if it is missing."""
        with self._reporting_errors():
            _create(self.path)
            disk.sync_folder(self.data)
        with self._reporting_errors(), self._connection("mode=rw") as database:
            database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
            database.execute("BEGIN IMMEDIATE")
            yield database
            # Folding the log in lets the server see a new `version`, and leaves no log that could
            # be applied to another copy of the file. If it fails, the change is safe in the log.
            with contextlib.suppress(sqlite3.Error):
                database.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def _read(self, options: str, query: Callable[[sqlite3.Connection], _Result]) -> _Result:
        with self._connection(options) as database:
            database.execute("BEGIN")
            return query(database)

    def _connection(self, options: str) -> contextlib.closing[sqlite3.Connection]:
        address = f"{self.path.absolute().as_uri()}?{options}"
        return contextlib.closing(sqlite3.connect(address, uri=True))

    @contextlib.contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, UnicodeDecodeError) as error:
            message = f"cannot use {self.path}: {error}"
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_IOERR_FSYNC:
                message += ". The change may have been made nonetheless; see `outboard user list`"
            raise StorageError(message) from None


def _create(path: Path) -> None:
    """Make a missing file. To open and close an existing one would release SQLite's locks on it."""
    with contextlib.suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)


def _version_of(path: Path, timestamp: str = "st_mtime_ns") -> Hashable:
    try:
        status = path.stat()
    except OSError as error:
        return error.errno
    time = getattr(status, timestamp)
    return object() if files.is_fresh(time) else (status.st_ino, status.st_size, time)
