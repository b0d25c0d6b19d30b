"""A manifest is a line with the format's version and a checksum, and then a JSON document."""

import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeAlias

from outboard_server.state.storage import files
from outboard_server.state.storage.tensor_files import TensorFile

# What a release has written must open in every later one. So a change of the format takes a new
# version, goes on reading the older ones, and adds a folder to tests/storage/formats/.
VERSION = 2

Document: TypeAlias = dict[str, Any]

_FIRST_LINE = re.compile(rb"outboard-snapshot (?P<version>[1-9]\d{0,5}) (?P<rest>.*)")
_TENSOR_FILE = re.compile(r"[0-9a-f]{24}\.safetensors")


def encode(document: Document, tensor_files: Iterable[TensorFile]) -> bytes:
    listed = {
        name: {"size": size, "data_bytes": data_bytes, "sha256": sha256}
        for name, size, data_bytes, sha256 in sorted(tensor_files)
    }
    text = json.dumps(document | {"files": listed}, default=lambda piece: piece.reference)
    body = text.encode() + b"\n"
    return f"outboard-snapshot {VERSION} {hashlib.sha256(body).hexdigest()}\n".encode() + body


def read(path: Path) -> tuple[Document, list[TensorFile]]:
    with files.reading(path):
        line, _, body = path.read_bytes().partition(b"\n")
        if not (first := _FIRST_LINE.fullmatch(line)):
            raise files.Unreadable(path, "does not begin as a manifest does")
        if (version := int(first["version"])) > VERSION:
            raise files.TooNew(
                path, f"is in snapshot format {version}, and this release reads up to {VERSION}"
            )
        if first["rest"] != hashlib.sha256(body).hexdigest().encode():
            raise files.Unreadable(path, "does not match its checksum")
        document = json.loads(body)
        listed = document.pop("files")
        if not all(map(is_tensor_file, listed)):
            raise files.Unreadable(path, "names a file that is not one of its own")
        return document, [
            TensorFile(name, entry["size"], entry["data_bytes"], entry["sha256"])
            for name, entry in listed.items()
        ]


def is_tensor_file(name: str) -> bool:
    return bool(_TENSOR_FILE.fullmatch(name))
