"""What the commands that talk to a server share."""

from pathlib import Path
from typing import Any

import click

from outboard._src.client import Client, connect
from outboard._src.workspace import Workspace
from outboard_protocol import wire
from outboard_protocol.command_line import UserPath
from outboard_protocol.errors import WorkspaceNotFoundError, quoted, suggestion

DEFAULT_WORKSPACE = "default"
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


def connected(address: str | None, **options: Any) -> Client:
    """Return a client that is closed when the command ends."""
    return click.get_current_context().with_resource(connect(address, **options))


def open_workspace(client: Client, name: str | None, *, create: bool = False) -> Workspace:
    """Open a workspace. It must exist unless `create` is set, so that a typo creates none."""
    name = DEFAULT_WORKSPACE if name is None else name
    return client.workspace(name if create else existing_workspace(client, name))


def existing_workspace(client: Client, name: str) -> str:
    """Return the name as `client.workspaces()` lists it."""
    listed, known = name.removeprefix(f"{client.user}/"), client.workspaces()
    if listed not in known:
        hint = suggestion(name, known)
        raise WorkspaceNotFoundError(f"there is no workspace {quoted(name)}{hint}")
    return listed


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def spec_as_json(tensor: wire.HasSpec) -> dict[str, Any]:
    return {"dtype": tensor.dtype.name, "shape": list(tensor.shape)}


def spec_as_text(tensor: wire.HasSpec) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}"


def printable(name: str) -> str:
    """Escape a name that has control characters, which could steer the terminal."""
    return name if name.isprintable() else repr(name)
