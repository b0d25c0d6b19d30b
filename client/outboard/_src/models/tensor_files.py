"""Reads and writes files of tensors: safetensors, and NumPy's .npy and .npz."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from outboard_protocol import wire
from outboard_protocol.disk import lookalike, replacing, reported
from outboard_protocol.errors import DtypeError, InvalidArgumentError, quoted
from outboard_protocol.wire import bfloat16

SUFFIXES = (".safetensors", ".npz", ".npy")
# The readers raise these for a file that is damaged, or of another format.
_DAMAGE = (
    safetensors.SafetensorError, zipfile.BadZipFile, zlib.error, AttributeError, EOFError,
    TypeError, ValueError,
)  # fmt: skip
_SAFETENSORS_DTYPES = {
    "BOOL", "U8", "I8", "U16", "I16", "U32", "I32", "U64", "I64", "F16", "BF16", "F32", "F64",
}  # fmt: skip
_NPY_SIGNATURE = b"\x93NUMPY"
_FROM_PYTORCH = "load it in PyTorch and write it with safetensors.torch.save_file"


def read(path: Path) -> dict[str, np.ndarray]:
    """Return a file's tensors by name. The one tensor of a .npy file is named after the file."""
    suffix = check_suffix(path)
    try:
        with reported("read", path):
            arrays = _READERS[suffix](path)
    except _DAMAGE as error:
        cause = lookalike(path) or _other_format(path) or error
        raise InvalidArgumentError(f"cannot read {path} as {suffix}: {cause}") from None
    for name, array in arrays.items():
        try:
            wire.as_dtype(array.dtype)
        except DtypeError:
            raise _unsupported(path, name, array.dtype) from None
    return arrays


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
        is_checkpoint = path.suffix.lower() in (".pt", ".pth", ".bin", ".ckpt") and path.exists()
        advice = f". To convert a PyTorch checkpoint, {_FROM_PYTORCH}" if is_checkpoint else ""
        raise InvalidArgumentError(f"{path} must end in one of {', '.join(SUFFIXES)}{advice}")
    return path.suffix.lower()


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    with safetensors.safe_open(path, "numpy") as file:
        names = file.keys()
        for name in names:
            if (dtype := file.get_slice(name).get_dtype()) not in _SAFETENSORS_DTYPES:
                raise _unsupported(path, name, dtype)
        return {name: file.get_tensor(name) for name in names}


def _read_npy(path: Path) -> dict[str, np.ndarray]:
    array = np.lib.format.open_memmap(path, "r")
    with path.open("rb") as file:
        file.seek(array.offset + array.nbytes)
        if file.read(len(_NPY_SIGNATURE)) == _NPY_SIGNATURE:
            raise ValueError("it holds several arrays in a row; save them with np.savez")
    return {path.stem: array}


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        # The Finder of macOS adds the folder __MACOSX to whatever it compresses.
        arrays = {name: archive[name] for name in archive if not name.startswith("__MACOSX/")}
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray):
            raise ValueError(f"its member {quoted(name)} is not an array")
    return arrays


_READERS = {".safetensors": _read_safetensors, ".npy": _read_npy, ".npz": _read_npz}


def _other_format(path: Path) -> str | None:
    """Say what the file really is, if its contents are of another known format than its suffix."""
    with path.open("rb") as file:
        start = file.read(128)
    if b"/data.pkl" in start or start.startswith(b"\x80\x02\x8a"):
        return f"it is a PyTorch checkpoint; {_FROM_PYTORCH}"
    if start.startswith(_NPY_SIGNATURE) and b"'|O'" in start:
        return "it holds Python objects, such as a dict or a ragged list; save arrays with np.savez"
    signatures = {".npy": (0, _NPY_SIGNATURE), ".npz": (0, b"PK"), ".safetensors": (8, b'{"')}
    for suffix, (offset, signature) in signatures.items():
        if start.startswith(signature, offset) and suffix != path.suffix.lower():
            return f"it is a {suffix} file, so give it that suffix"
    return None


def _unsupported(path: Path, name: str, dtype: object) -> DtypeError:
    # NumPy writes a dtype that it does not know, such as bfloat16, as so many raw bytes.
    is_raw = isinstance(dtype, np.dtype) and dtype.kind == "V" and not dtype.names
    advice = "save bfloat16 as .safetensors" if is_raw else "convert it, such as to float32"
    return DtypeError(f"{quoted(name)} in {path}: the dtype {dtype} is not supported; {advice}")


def _write_safetensors(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    try:
        safetensors.numpy.save_file(dict(arrays), path)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None


def _write_npz(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Write like np.savez, which would take tensors named "file" or "allow_pickle" for options."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array, allow_pickle=False)
