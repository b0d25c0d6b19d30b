"""Reads the files that users name, and writes files so that they survive a power cut."""

import contextlib
import errno
import json
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

from outboard_protocol.errors import InvalidArgumentError

PathLike: TypeAlias = str | os.PathLike[str]

_WEB_PAGE = "it is a web page; download the file that it links to"
_LOOKALIKES = {
    b"version https://git-lfs": "it is a Git LFS pointer; get the file itself with `git lfs pull`",
    b"<!doctype html": _WEB_PAGE,
    b"<html": _WEB_PAGE,
    b"\x1f\x8b": "it is compressed with gzip; unpack it first",
}


def as_path(path: PathLike) -> Path:
    """Return the path with `~` expanded, which a shell omits in `--data=~/x` and in settings."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidArgumentError(f"expected the path of a file, not {type(path).__name__}")
    return Path(path if os.path.lexists(path) else os.path.expanduser(path))  # noqa: PTH111


def read_text(path: Path) -> str:
    """Read text, allowing for the byte-order mark and the UTF-16 that Windows programs save."""
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data), "replace")


def lookalike(path: Path) -> str | None:
    """Say what the file really is, if it is one of the things that a failed download leaves."""
    with reported("read", path), path.open("rb") as file:
        start = file.read(256).lstrip().lower()
    causes = (cause for signature, cause in _LOOKALIKES.items() if start.startswith(signature))
    return next(causes, None) if start else "it is empty"


@contextlib.contextmanager
def reported(verb: str, what: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidArgumentError(f"cannot {verb} {what}: {error.strerror or error}") from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which replaces `path` only if the block succeeds."""
    temporary = path.parent / f".outboard-{secrets.token_hex(8)}.tmp"
    with reported("write", path):
        try:
            yield temporary
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())
            rename(temporary, path)
        except BaseException:
            temporary.unlink(missing_ok=True)
            raise


def write_privately(path: Path, data: bytes) -> None:
    """Write a file atomically. Other accounts can never read it."""
    with replacing(path) as temporary:
        temporary.touch(0o600, exist_ok=False)
        temporary.write_bytes(data)


def rename(source: Path, target: Path) -> None:
    """Rename a file within its folder, durably. It replaces the target if there is one."""
    source.replace(target)
    sync_folder(target.parent)


def remove(path: Path) -> None:
    """Remove a file durably, if it exists."""
    with contextlib.suppress(FileNotFoundError):
        path.unlink()
        sync_folder(path.parent)


def make_folder(path: Path, mode: int = 0o700) -> None:
    """Make a folder and its parents durably, if they are missing. The mode is not the parents'."""
    missing = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(mode, parents=True, exist_ok=True)
    for folder in missing:
        sync_folder(folder.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_folder(path: Path) -> None:
    """Put on disk which names a folder has, if the system is able to."""
    try:
        sync(path)
    except OSError as error:
        # Windows opens no folder, and some network file systems sync none.
        if error.errno not in (errno.EACCES, errno.EINVAL):
            raise
