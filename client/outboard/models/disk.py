"""Reading and writing the client's own files."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

from outboard.errors import InvalidArgumentError

PathLike: TypeAlias = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidArgumentError(f"expected the path of a file, not {type(path).__name__}")
    return Path(path)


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
