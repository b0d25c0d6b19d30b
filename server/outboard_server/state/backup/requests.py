"""How a backup asks a running server to save: by an empty file in the data folder.

Whoever may write there may ask, from another container too. The file's suffix is the state of the
request, and the server deletes the file once it has saved.
"""

import fcntl
import secrets
import time
from pathlib import Path

from outboard_protocol.errors import StorageError
from outboard_server.state.backup import layout

NEW, TAKEN, FAILED = ".new", ".taken", ".failed"
POLL_SECONDS = 0.2

_ANSWER_SECONDS = 30.0  # The server must take a request this soon, but may save for longer.


def unanswered(data: Path) -> list[Path]:
    """List the open requests, including those that a server took before it crashed."""
    return [path for path in data.glob("backup-*.request.*") if path.suffix != FAILED]


def wait_for_save(data: Path) -> None:
    """Wait until the folder's server, if it has one, has saved all that it has committed."""
    if not _is_served(data):
        return
    request = data / f"backup-{secrets.token_hex(8)}.request{NEW}"
    taken, failed = request.with_suffix(TAKEN), request.with_suffix(FAILED)
    deadline = time.monotonic() + _ANSWER_SECONDS
    try:
        request.touch(0o600)
    except OSError as error:
        raise StorageError(f"the server cannot be asked to save ({error.strerror})") from None
    try:
        # The states are read in the order in which they follow each other, so none is missed.
        while (request.exists() or taken.exists()) and _is_served(data):
            if time.monotonic() > deadline and request.exists():
                raise StorageError("the server does not answer a request to save")
            time.sleep(POLL_SECONDS)
        if failed.exists():
            raise StorageError("the server could not save every workspace, and its log says why")
        if request.exists() or taken.exists():
            raise StorageError("the server stopped before it had answered a request to save")
    finally:
        for path in (request, taken, failed):
            path.unlink(missing_ok=True)


def _is_served(data: Path) -> bool:
    """Whether a server has the lock. Unlike `filelock`, this works in a read-only folder too."""
    try:
        with (data / layout.LOCK).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
