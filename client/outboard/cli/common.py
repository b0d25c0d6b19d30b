"""What the commands that talk to a server share."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from outboard._src.client import Client, connect
from outboard._src.workspace import Workspace
from outboard_protocol import wire
from outboard_protocol.disk import as_path
from outboard_protocol.errors import WorkspaceNotFoundError, quoted, suggestion

DEFAULT_WORKSPACE = "default"


class UserPath(click.Path):
    """A `Path`, with `~` expanded before it is checked."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        super().convert(path := as_path(value), param, ctx)
        return path


FILE = UserPath(dir_okay=False)

address_option = click.option(
    "--address",
    metavar="HOST:PORT",
    help="The server, if not that of OUTBOARD_ADDRESS or of `outboard login`.",
)
workspace_option = click.option(
    "-w",
    "--workspace",
    envvar="OUTBOARD_WORKSPACE",
    show_envvar=True,
    metavar="NAME",
    help=f'The workspace, if not "{DEFAULT_WORKSPACE}".',
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def connected(address: str | None) -> Client:
    """A client that lasts as long as the command."""
    return click.get_current_context().with_resource(connect(address))


def open_workspace(client: Client, name: str | None, *, create: bool = False) -> Workspace:
    """Unless asked to, a mistyped name must not leave an empty workspace behind."""
    name = DEFAULT_WORKSPACE if name is None else name
    if not create and name.removeprefix(f"{client.user}/") not in (known := client.workspaces()):
        hint = suggestion(name, known)
        raise WorkspaceNotFoundError(f"there is no workspace {quoted(name)}{hint}")
    return client.workspace(name)


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def spec_as_json(tensor: wire.HasSpec) -> dict[str, Any]:
    return {"dtype": tensor.dtype.name, "shape": list(tensor.shape)}


def spec_as_text(tensor: wire.HasSpec) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}"


def printable(name: str) -> str:
    """Others choose names, so none may reach a terminal as control characters."""
    return name if name.isprintable() else repr(name)


def report(as_json: bool, document: Any, lines: Iterable[str]) -> None:
    for line in [json.dumps(document, allow_nan=False)] if as_json else lines:
        click.echo(line)
