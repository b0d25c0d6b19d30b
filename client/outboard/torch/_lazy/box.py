"""The workspace in which the device's tensors live."""

import sys

from outboard._src import client
from outboard._src.transport import settings
from outboard._src.workspace import Workspace


class _Box:
    workspace: Workspace | None = None


def workspace() -> Workspace:
    """Return the device's workspace. Unless one has been given, it is private to this process."""
    if _Box.workspace is None:
        _Box.workspace, _ = _connect()._private_workspace("torch-", _Box)
    return _Box.workspace


def use(workspace: Workspace) -> None:
    _Box.workspace = workspace


def _connect() -> client.Client:
    if settings.default_address():
        return client.connect()
    embedded = client.embedded()
    print(
        f"Outboard: you are not logged in, so the device 'outboard' is a private server on this "
        f"machine ({embedded.device_description}). To use a shared box, run `outboard login`.",
        file=sys.stderr,
    )
    return embedded
