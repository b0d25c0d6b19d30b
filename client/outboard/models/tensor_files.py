"""Files of tensors: safetensors, and NumPy's .npy and .npz."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from outboard.errors import DtypeError, InvalidArgumentError
from outboard.models.disk import replacing, reported
from outboard.wire import bfloat16

SUFFIXES = (".safetensors", ".npz", ".npy")
# What the readers raise for a file that is damaged, or of another format.
_DAMAGE = (
    safetensors.SafetensorError, zipfile.BadZipFile, zlib.error, AttributeError, EOFError,
    TypeError, ValueError,
)  # fmt: skip


def read(path: Path) -> dict[str, np.ndarray]:
    """By name. The one tensor of a .npy file is named after the file."""
    suffix = check_suffix(path)
    try:
        with reported("read", path):
            if suffix == ".safetensors":
                return safetensors.numpy.load_file(path)
            if suffix == ".npy":
                return {path.stem: np.lib.format.open_memmap(path, "r")}
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return dict(archive)
    except _DAMAGE as error:
        raise InvalidArgumentError(f"cannot read {path} as {suffix}: {error}") from None


def read_one(path: Path) -> np.ndarray:
    arrays = list(read(path).values())
    if len(arrays) != 1:
        raise InvalidArgumentError(f"{path} holds {len(arrays)} tensors, and one name needs one")
    return arrays[0]


def write(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    suffix = check_suffix(path)
    if suffix == ".npy" and len(arrays) != 1:
        raise InvalidArgumentError(f"{path} can hold one tensor, not {len(arrays)}")
    if suffix != ".safetensors" and any(array.dtype == bfloat16 for array in arrays.values()):
        raise DtypeError(f"{suffix} cannot hold bfloat16; use .safetensors")
    if suffix == ".safetensors" and "__metadata__" in arrays:
        raise InvalidArgumentError("safetensors reserves the name '__metadata__'; use .npz")
    with replacing(path) as temporary:
        if suffix == ".safetensors":
            _write_safetensors(temporary, arrays)
        elif suffix == ".npz":
            _write_npz(temporary, arrays)
        else:
            with temporary.open("wb") as file:
                np.save(file, next(iter(arrays.values())), allow_pickle=False)


def check_suffix(path: Path) -> str:
    if path.suffix.lower() not in SUFFIXES:
        raise InvalidArgumentError(f"{path} must end in one of {', '.join(SUFFIXES)}")
    return path.suffix.lower()


def _write_safetensors(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    try:
        safetensors.numpy.save_file(dict(arrays), path)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None


def _write_npz(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """np.savez would take tensors named "file" or "allow_pickle" for its own arguments."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array, allow_pickle=False)
