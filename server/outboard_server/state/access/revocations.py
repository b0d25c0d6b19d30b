"""The revoked tokens, kept apart from the users file so that an older copy of that revives none.

Each is an empty file named after the token's hash. Such a file cannot be damaged, and copying a
backup over the folder can only add to them.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from outboard_protocol import disk
from outboard_protocol.errors import StorageError


class Revocations:
    def __init__(self, data: Path) -> None:
        self.folder = data / "revoked"

    def read(self) -> set[str]:
        """Return the hashes of the revoked tokens, in hexadecimal."""
        try:
            return {path.name for path in self.folder.iterdir()}
        except FileNotFoundError:
            return set()

    @contextlib.contextmanager
    def adding(self, token_hash: bytes) -> Iterator[None]:
        """Revoke a token before the block begins, and take that back if the block fails."""
        path = self.folder / token_hash.hex()
        with contextlib.ExitStack() as undo:
            # The server must be able to read the folder even if root has run the command.
            disk.make_folder(self.folder, mode=0o755)
            if not path.exists():
                undo.callback(_take_back, path)
                path.touch(0o600)
            for synced in (self.folder, self.folder.parent):
                disk.sync_folder(synced)
            yield
            undo.pop_all()


def _take_back(path: Path) -> None:
    try:
        disk.remove(path)
    except OSError as error:
        raise StorageError(
            f"cannot use {path.parent}: {error.strerror}. The token may have been revoked "
            "nonetheless; see `outboard user list` once the disk works"
        ) from None
