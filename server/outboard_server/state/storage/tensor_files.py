"""Safetensors files, which never change once they are written.

The library wants all of a file's tensors in host memory at once, and has no checksums. Here each
tensor streams between its own memory and the disk, and is hashed on the way, outside the GIL.
"""

import contextlib
import hashlib
import json
import os
import secrets
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

from outboard_kernels.program import Spec
from outboard_server.state.storage import files

SUFFIX = ".safetensors"

_CHUNK_BYTES = 1 << 20
_DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


class TensorFile(NamedTuple):
    name: str
    size: int
    data_bytes: int  # without the header
    sha256: str


class Source(NamedTuple):
    """A tensor that may still be on a device."""

    spec: Spec
    read: Callable[[], np.ndarray]


def write(folder: Path, tensors: Mapping[str, Source]) -> TensorFile:
    path = folder / (secrets.token_hex(12) + SUFFIX)
    # The widest elements come first, so that every tensor is aligned for readers that map it.
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].spec.dtype.itemsize))
    digest = hashlib.sha256()
    with files.creating(path) as file:
        for chunk in _chunks(ordered):
            digest.update(chunk)
            file.write(chunk)
        size = file.tell()
    # An earlier time makes any later write show, even one within the same tick of the clock.
    earlier = path.stat().st_mtime_ns - 2 * files.CLOCK_TICK_NS
    with contextlib.suppress(PermissionError):  # Some mounts give all files to another account.
        os.utime(path, ns=(earlier, earlier))
    data_bytes = sum(tensor.spec.nbytes for tensor in tensors.values())
    return TensorFile(path.name, size, data_bytes, digest.hexdigest())


def read(folder: Path, expected: TensorFile, keys: Collection[str]) -> dict[str, np.ndarray]:
    """Return the tensors with these keys, and verify the whole file."""
    path, digest, arrays = folder / expected.name, hashlib.sha256(), {}
    with files.reading(path), path.open("rb") as file:
        if (size := path.stat().st_size) != expected.size:
            raise files.Unreadable(path, f"has {size:,} bytes instead of {expected.size:,}")
        digest.update(header := file.read(size - expected.data_bytes))
        for key, entry in json.loads(header[8:]).items():
            spec = Spec(_DTYPES[entry["dtype"]], tuple(entry["shape"]))
            if file.tell() + spec.nbytes > size:
                raise files.Unreadable(path, "is malformed")
            if key in keys:
                arrays[key] = np.empty(spec.shape, spec.dtype)
                file.readinto(memory := _memory_of(arrays[key]))
                digest.update(memory)
            else:
                for left in range(spec.nbytes, 0, -_CHUNK_BYTES):
                    digest.update(file.read(min(left, _CHUNK_BYTES)))
        if digest.hexdigest() != expected.sha256:
            raise files.Unreadable(path, "does not match its checksum")
        return {key: arrays[key] for key in keys}


def _chunks(tensors: Mapping[str, Source]) -> Iterator[bytes | memoryview]:
    yield _header(tensors)
    for tensor in tensors.values():
        array = tensor.read()
        elements = array.reshape(-1) if array.flags.c_contiguous else array.flat
        count = _CHUNK_BYTES // array.itemsize
        for start in range(0, array.size, count):
            yield _memory_of(elements[start : start + count])


def _header(tensors: Mapping[str, Source]) -> bytes:
    entries, end = {}, 0
    for key, (spec, _) in tensors.items():
        start, end = end, end + spec.nbytes
        shape = list(map(int, spec.shape))
        entries[key] = {"dtype": _CODES[spec.dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _memory_of(contiguous: np.ndarray) -> memoryview:
    return contiguous.reshape(-1).view(np.uint8).data
