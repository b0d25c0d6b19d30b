"""An ONNX file on the client's disk, and the external data beside it. Nothing here parses it."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PureWindowsPath

from outboard_protocol import wire
from outboard_protocol.disk import lookalike, reported
from outboard_protocol.errors import InvalidArgumentError, quoted
from outboard_protocol.v1.models_pb2 import ExternalRange, ModelDescription

_LFS_POINTER = b"version https://git-lfs"


class OnnxFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with reported("read", path):
            self.nbytes = path.stat().st_size

    def chunks(self) -> Iterator[bytes]:
        return _read(self.path, 0, self.nbytes)

    def external_chunks(self, ranges: Sequence[ExternalRange]) -> Iterator[bytes]:
        """Return the bytes of these ranges of external data. All are checked before any is read."""
        paths = [self._locate(part) for part in ranges]
        return (
            chunk
            for path, part in zip(paths, ranges, strict=True)
            for chunk in _read(path, part.offset, part.length)
        )

    def is_source_of(self, model: ModelDescription) -> bool:
        return (
            _digest(self.chunks()) == model.file_digest
            and _digest(self.external_chunks(model.external)) == model.external_digest
        )

    def _locate(self, part: ExternalRange) -> Path:
        """Return the path of a data file, or raise if the file is unsafe to send or too short.

        The model names the path, so it must not be able to reach just any file of the user's. A
        download cache links a model and its data to files in one other folder, so a link may lead
        to the folder where the model really is, if the model is a link too.
        """
        label = f"the data file {quoted(part.path)} of {self.path}"
        written = PureWindowsPath(part.path)  # This class knows both kinds of separator and root.
        if written.anchor or ".." in written.parts or "\0" in part.path:
            raise InvalidArgumentError(f"{label} is outside the model's folder")
        with reported("read", label):
            path = (self.path.parent / part.path).resolve(strict=True)
            size = path.stat().st_size
        is_inside = path.is_relative_to(self.path.parent.resolve())
        if not (is_inside or path.parent == self.path.resolve().parent):
            raise InvalidArgumentError(f"{label} is a link that leads outside the model's folder")
        if not path.is_file():
            raise InvalidArgumentError(f"{label} is not a file")
        if b"".join(_read(path, 0, min(size, len(_LFS_POINTER)))) == _LFS_POINTER:
            raise InvalidArgumentError(
                f"{label} is a Git LFS pointer; get the file itself with `git lfs pull`"
            )
        if size < part.offset + part.length:
            needed = part.offset + part.length
            cause = f"it has {size:,} bytes, and the model needs {needed:,} or more"
            raise InvalidArgumentError(f"{label} is too short: {lookalike(path) or cause}")
        return path


def _read(path: Path, offset: int, length: int) -> Iterator[bytes]:
    with reported("read", path), path.open("rb") as file:
        file.seek(offset)
        while length:
            if not (chunk := file.read(min(length, wire.CHUNK_BYTES))):
                raise InvalidArgumentError(f"{path} became shorter while it was being read")
            length -= len(chunk)
            yield chunk


def _digest(chunks: Iterable[bytes]) -> bytes:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.digest()
