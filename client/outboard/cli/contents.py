"""The commands that list, copy and remove what a server holds."""

from pathlib import Path

import click

from outboard._src.models import tensor_files
from outboard.cli import common
from outboard.cli.common import printable
from outboard_protocol.command_line import json_option, report
from outboard_protocol.errors import BlobNotFoundError, quoted, suggestion


@click.command()
@click.argument("prefix", default="")
@common.workspace_option
@common.address_option
@json_option
def ls(prefix: str, workspace: str | None, address: str, as_json: bool) -> None:
    """List the workspaces or, given one, its models and blobs.

    PREFIX keeps only the names that start with it.
    """
    client = common.connected(address)
    if workspace is None:
        names = [name for name in client.workspaces() if name.startswith(prefix)]
        report(as_json, {"workspaces": names}, map(printable, names))
        return
    ws = common.open_workspace(client, workspace)
    models = [name for name in ws.models() if name.startswith(prefix)]
    blobs = {name: spec for name, spec in ws.blobs().items() if name.startswith(prefix)}
    rows = [(printable(name), "model") for name in models]
    rows += [(printable(name), common.spec_as_text(spec)) for name, spec in blobs.items()]
    width = max((len(name) for name, _ in rows), default=0)
    report(
        as_json,
        {"models": models, "blobs": {name: common.spec_as_json(s) for name, s in blobs.items()}},
        (f"{name:{width}}  {kind}" for name, kind in rows),
    )


@click.command()
@click.argument("file", type=common.FILE)
@click.option("--name", help="Of the model, or of a file's only tensor. By default, the file's.")
@click.option("--prefix", default="", help="Put this before the name of each tensor.")
@click.option("--replace", is_flag=True, help="Discard a model of that name, with its weights.")
@common.workspace_option
@common.address_option
@json_option
def put(
    file: Path,
    name: str | None,
    prefix: str,
    replace: bool,
    workspace: str | None,
    address: str,
    as_json: bool,
) -> None:
    """Upload a model (.onnx) or tensors (.safetensors, .npz, .npy)."""
    if common.is_onnx(file) and prefix:
        raise click.UsageError("a model's blobs have its --name as their prefix")
    ws = common.open_workspace(common.connected(address), workspace, create=True)
    if common.is_onnx(file):
        model = ws.load_onnx(file, name, replace=replace)
        report(as_json, {"model": model.name, "blobs": model.blobs}, [printable(model.name)])
        return
    if name is None:
        blobs = ws.feed_file(file, prefix=prefix)
    else:
        ws.feed(prefix + name, tensor_files.read_one(file))
        blobs = [prefix + name]
    report(as_json, {"blobs": blobs}, map(printable, blobs))


@click.command()
@click.argument("names", nargs=-1)
@click.option("-o", "--output", type=common.FILE, required=True, help="The file to write.")
@click.option("--prefix", default="", help="Take the blobs that start with this, and drop it.")
@common.workspace_option
@common.address_option
def get(
    names: tuple[str, ...], output: Path, prefix: str, workspace: str | None, address: str
) -> None:
    """Download a model (.onnx) or blobs (.safetensors, .npz, .npy).

    Without NAMES, it takes all the blobs.
    """
    if common.is_onnx(output) and (len(names) != 1 or prefix):
        raise click.UsageError("an ONNX file takes the name of one model, and no --prefix")
    ws = common.open_workspace(common.connected(address), workspace)
    if common.is_onnx(output):
        ws.model(names[0]).export(output)
    else:
        ws.export_blobs(output, names or None, prefix=prefix)


@click.command()
@click.argument("names", nargs=-1)
@click.option(
    "--model", "are_models", is_flag=True, help="NAMES are models: remove their blobs too."
)
@click.option("--all", "everything", is_flag=True, help="Remove the workspace that -w names.")
@common.workspace_option
@common.address_option
def rm(
    names: tuple[str, ...], are_models: bool, everything: bool, workspace: str | None, address: str
) -> None:
    """Remove blobs, models or a whole workspace."""
    if everything == bool(names) or (everything and are_models):
        raise click.UsageError("give either names or --all")
    if everything:
        if workspace is None:
            raise click.UsageError("--all needs --workspace")
        common.connected(address).delete_workspace(workspace)
        return
    ws = common.open_workspace(common.connected(address), workspace)
    kind, known = ("model", ws.models()) if are_models else ("blob", ws.blobs())
    for name in names:  # All are checked first, so that a typo removes nothing.
        if name not in known:
            raise BlobNotFoundError(f"there is no {kind} {quoted(name)}{suggestion(name, known)}")
    for name in dict.fromkeys(names):
        (ws.delete_model if are_models else ws.delete)(name)
