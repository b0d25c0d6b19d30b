"""Reading and writing the client's own files."""

import contextlib
import json
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

from outboard.errors import InvalidArgumentError

PathLike: TypeAlias = str | os.PathLike[str]

_WEB_PAGE = "it is a web page; download the file that it links to"
_LOOKALIKES = {
    b"version https://git-lfs": "it is a Git LFS pointer; get the file itself with `git lfs pull`",
    b"<!doctype html": _WEB_PAGE,
    b"<html": _WEB_PAGE,
    b"\x1f\x8b": "it is compressed with gzip; unpack it first",
}


def as_path(path: PathLike) -> Path:
    """With `~` expanded, which a shell does not do in `--data=~/x` or in a file of settings."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidArgumentError(f"expected the path of a file, not {type(path).__name__}")
    return Path(path if os.path.lexists(path) else os.path.expanduser(path))  # noqa: PTH111


def read_text(path: Path) -> str:
    """Programs on Windows save a byte-order mark, and PowerShell's `>` saves UTF-16."""
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data), "replace")


def lookalike(path: Path) -> str | None:
    """What the file is, if it is one of the things that a failed download leaves."""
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
    """Gives a path to write to, which takes the place of `path` only if the block succeeds."""
    temporary = path.parent / f".outboard-{secrets.token_hex(8)}.tmp"
    with reported("write", path):
        try:
            yield temporary
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
