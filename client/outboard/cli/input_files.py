"""Turns the `--input` options of `outboard run` into a model's arguments."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import click
import numpy as np

from outboard._src.models import tensor_files
from outboard._src.models.model import Model
from outboard_protocol import wire
from outboard_protocol.disk import as_path
from outboard_protocol.errors import DtypeError, InvalidArgumentError, quoted


class InputFile(NamedTuple):
    arrays: dict[str, np.ndarray]
    is_named: bool  # False if the file has one array, and nobody has named it.


def read(argument: str) -> InputFile:
    name, file = _split(argument)
    path = as_path(file)
    if name is not None:
        return InputFile({name: tensor_files.read_one(path)}, True)
    arrays = tensor_files.read(path)
    return InputFile(arrays, path.suffix.lower() != ".npy" and list(arrays) != ["arr_0"])


def bind(files: Sequence[InputFile], model: Model) -> dict[str, np.ndarray]:
    """Return the files' arrays by the name of the input that each is for, and in its dtype."""
    required = model.inputs
    ports, bound = required | model.optional_inputs, {}
    for file in files:
        for label, array in file.arrays.items():
            is_for_the_only_input = len(required) == 1 and not (file.is_named or label in ports)
            name = next(iter(required)) if is_for_the_only_input else label
            if name in bound:
                raise click.UsageError(f"the input {quoted(name)} is given twice")
            dtype = ports[name].dtype if name in ports else None
            bound[name] = array if dtype is None else _converted(name, array, dtype)
    return bound


def _split(argument: str) -> tuple[str | None, str]:
    """Split NAME=FILE. Both may contain `=`, as in `lr=0.1/x.npy`, so the files on disk decide."""
    readings: list[tuple[str | None, str]] = [(None, argument)]
    if not argument.startswith(("./", "../")):
        equals = [position for position, letter in enumerate(argument) if letter == "="]
        readings += [(argument[:position], argument[position + 1 :]) for position in equals]
    found = [(name, file) for name, file in readings if os.path.isfile(as_path(file))]  # noqa: PTH113
    if not found:
        raise InvalidArgumentError(f"there is no file {' or '.join(f for _, f in readings)}")
    if len(found) > 1:
        files = " or ".join(file for _, file in found)
        raise click.UsageError(f"{argument} could mean the file {files}; start the path with ./")
    return found[0]


def _converted(name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert an array to its input's dtype, since NumPy saves float64 and int64 by default.

    Floats may be rounded, and other values must stay exact. Bytes are left for the model to refuse
    as floats: they are most often an image that has not been scaled.
    """
    if array.dtype == dtype or (array.itemsize == 1 and _is_float(dtype)):
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    if _is_float(array.dtype) and _is_float(dtype):
        is_kept = np.isfinite(converted) == np.isfinite(array)
    else:
        is_kept = converted == array
    if not is_kept.all():
        raise DtypeError(
            f"the input {quoted(name)} is {dtype}, which cannot hold the value "
            f"{array[~is_kept][0]} of its {array.dtype.name} file"
        )
    return converted


def _is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtype == wire.bfloat16
