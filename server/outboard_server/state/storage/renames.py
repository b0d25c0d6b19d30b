"""The last step of every change on disk: a rename that is either synced or taken back."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from outboard_protocol import disk
from outboard_server.state.storage import files


class InDoubt(OSError):
    """The disk took a rename, and then refused both to sync it and to take it back."""


class Renamer:
    """Renames files. A method that returns has made a durable change, and one that raises none.

    No program can promise that of a disk that stops between the rename and its sync. Then the
    error is `InDoubt`, and the rename is taken back as soon as `settle` is able to.
    """

    def __init__(self) -> None:
        self._undo: Callable[[], object] | None = None

    def settle(self) -> None:
        """Take back the rename that is in doubt, if there is one."""
        if self._undo:
            self._undo()
            self._undo = None

    def move(self, source: Path, target: Path) -> None:
        """Rename a file or a folder to a name that is not in use."""
        self._commit(source, target, undo=lambda: target.rename(source))

    def write(self, path: Path, data: bytes) -> None:
        """Make or replace a file. The caller clears away the `.tmp` files that this leaves."""
        self.settle()
        with files.creating(draft := files.temporary(path.parent)) as file:
            file.write(data)
        if files.size_of(path) is None:
            self.move(draft, path)
        else:
            # Undoing must take no more than a rename, since the disk may be full by then.
            previous = _second_name_for(path)
            self._commit(draft, path, undo=lambda: previous.replace(path))

    def _commit(self, source: Path, target: Path, undo: Callable[[], object]) -> None:
        self.settle()
        source.replace(target)
        folders = dict.fromkeys([target.parent, source.parent])
        try:
            for folder in folders:
                disk.sync(folder)
        except OSError as error:
            self._undo = undo
            try:
                self.settle()
            except OSError:
                raise InDoubt(
                    error.errno,
                    f"{error.strerror}. The disk also refused to undo the change, so a crash may "
                    "yet bring it about",
                ) from error
            with contextlib.suppress(OSError):
                for folder in folders:
                    disk.sync(folder)
            raise


def _second_name_for(path: Path) -> Path:
    other = files.temporary(path.parent)
    try:
        os.link(path, other)
    except OSError:  # Not every file system has hard links.
        with files.creating(other) as copy:
            copy.write(path.read_bytes())
    return other
