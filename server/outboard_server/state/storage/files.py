"""Private files that survive a power cut, and the ways in which reading them fails."""

import contextlib
import hashlib
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from outboard_protocol.errors import StorageError

# The clock that stamps files ticks at least this often, on every usual file system.
CLOCK_TICK_NS = 20_000_000


class Unreadable(Exception):
    """A file is not as this release would have written it."""

    def __init__(self, path: Path, why: str) -> None:
        super().__init__(f"{Path(*path.parts[-3:])} {why}")  # the path within the data folder


class TooNew(Unreadable):
    """A file was written by a later release, in a format that this one cannot read."""


def hashed_name(name: str) -> str:
    """Return a file name for a user's text that is safe and distinct on every file system."""
    return hashlib.sha256(name.encode()).hexdigest()[:32]


@contextlib.contextmanager
def creating(path: Path) -> Iterator[BinaryIO]:
    """Write a private file and sync it. Its name is durable only once its folder is synced too."""
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def temporary(folder: Path) -> Path:
    return folder / f"{secrets.token_hex(8)}.tmp"


def dated_name() -> str:
    """Return a unique name that shows when something was put aside."""
    return f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(2)}"


def size_of(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return None


def is_fresh(timestamp_ns: int) -> bool:
    """Whether a file could be changed now and yet keep this timestamp."""
    return abs(time.time_ns() - timestamp_ns) < CLOCK_TICK_NS


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Raise `Unreadable` for whatever goes wrong in reading the file or in making sense of it."""
    try:
        yield
    except FileNotFoundError:
        raise Unreadable(path, "is missing") from None
    except OSError as error:
        raise Unreadable(path, f"cannot be read ({error.strerror})") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Unreadable(path, "is malformed") from error


@contextlib.contextmanager
def failing_to(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"the server cannot {action}: {error.strerror or error}") from error
