"""Tells whether a tensor file still holds what was written to it, mostly without reading it."""

import contextlib
import os
import threading
import weakref
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from outboard_server.state.storage import files, tensor_files
from outboard_server.state.storage.tensor_files import TensorFile


class _Record(dict[int, os.stat_result]):
    """By inode, the status that each copy of a tensor file had when it was last found intact."""


# Forks link a file under the same random name. So they share its record here, and the damage that
# one of them finds is known to all.
_records = weakref.WeakValueDictionary[str, _Record]()
_records_lock = threading.Lock()


class IntegrityChecker:
    """Checks the tensor files of one folder."""

    def __init__(self) -> None:
        self._held: dict[str, _Record] = {}

    def is_damaged(self, folder: Path, file: TensorFile) -> bool:
        """Whether the file is damaged. It is read only if it may have changed since a check."""
        known = self._record(file)
        try:
            now = (folder / file.name).stat()
            if (before := known.get(now.st_ino)) and _is_untouched(before, now):
                if before.st_nlink != now.st_nlink:
                    known[now.st_ino] = now
                return False
            with self.verifying(folder, [file]):
                tensor_files.read(folder, file, keys=())
        except (OSError, files.Unreadable):
            return True
        return False

    def note_written(self, folder: Path, file: TensorFile) -> None:
        status = (folder / file.name).stat()
        self._record(file)[status.st_ino] = status

    @contextlib.contextmanager
    def verifying(self, folder: Path, needed: Sequence[TensorFile]) -> Iterator[None]:
        """Record the files as intact if the block, which verifies them, succeeds; else as not."""
        statuses = {}
        try:
            for file in needed:
                with files.reading(path := folder / file.name):
                    if not files.is_fresh((status := path.stat()).st_mtime_ns):
                        statuses[file] = status
            yield
        except files.Unreadable:
            for file in needed:
                self._record(file).clear()
            raise
        for file, status in statuses.items():
            self._record(file)[status.st_ino] = status

    def keep_only(self, names: Collection[str]) -> None:
        self._held = {name: record for name, record in self._held.items() if name in names}

    def _record(self, file: TensorFile) -> _Record:
        with _records_lock:
            record = self._held[file.name] = _records.setdefault(file.name, _Record())
        return record


def _is_untouched(before: os.stat_result, now: os.stat_result) -> bool:
    # A tool can put the modification time back, but not the change time. That one also moves
    # whenever a fork links or unlinks the file, which is no reason to read it.
    return (before.st_size, before.st_mtime_ns) == (now.st_size, now.st_mtime_ns) and (
        before.st_ctime_ns == now.st_ctime_ns or before.st_nlink != now.st_nlink
    )
