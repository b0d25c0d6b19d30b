"""The command that runs a model on files."""

import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click
import numpy as np

from outboard._src.client import Client
from outboard._src.models import tensor_files
from outboard._src.models.model import Model
from outboard.cli import common, input_files
from outboard_protocol.command_line import json_option, report


@click.command()
@click.argument("model")
@click.option(
    "-i",
    "--input",
    "inputs",
    multiple=True,
    metavar="[NAME=]FILE",
    help="One input, whose NAME is optional if there is no other; or a file with several.",
)
@click.option(
    "-o",
    "--output",
    type=common.FILE,
    help="Write the outputs to a .npz, .safetensors or .npy file, instead of printing them.",
)
@common.workspace_option
@common.address_option
@json_option
def run(
    model: str,
    inputs: tuple[str, ...],
    output: Path | None,
    workspace: str | None,
    address: str,
    as_json: bool,
) -> None:
    """Run a model once.

    MODEL is the name of a loaded one, or a .onnx file, which the server then does not keep.
    """
    if output:
        tensor_files.check_suffix(output)
    files = [input_files.read(argument) for argument in inputs]
    opened = _open(common.connected(address), model, workspace)
    outputs = opened(**input_files.bind(files, opened))
    if output:
        tensor_files.write(output, outputs)
    document = {
        name: common.spec_as_json(array) | ({} if output else {"values": _json_values(array)})
        for name, array in outputs.items()
        if as_json
    }
    report(as_json, document, _lines(outputs, with_values=not output))


def _open(client: Client, model: str, workspace: str | None) -> Model:
    if not common.is_onnx(Path(model)):
        return common.open_workspace(client, workspace).model(model)
    scratch = client.workspace(f"run-{secrets.token_hex(8)}")
    click.get_current_context().call_on_close(lambda: client.delete_workspace(scratch.name))
    return scratch.load_onnx(model)


def _json_values(array: np.ndarray) -> Any:
    """Return nested lists. JSON lacks NaN and infinity, so they become "nan", "inf" and "-inf"."""
    if array.dtype.kind in "biu":
        return array.tolist()
    wide = array.astype(np.float64)
    values, is_special = wide.astype(object), ~np.isfinite(wide)
    values[is_special] = [str(value) for value in wide[is_special]]
    return values.tolist()


def _lines(outputs: Mapping[str, np.ndarray], with_values: bool) -> Iterator[str]:
    for name, array in outputs.items():
        yield f"{common.printable(name)}: {common.spec_as_text(array)}"
        if with_values:
            yield str(array)
