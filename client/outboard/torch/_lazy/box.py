"""The workspace in which the device's tensors live."""

import contextlib
import sys
from collections.abc import Callable
from dataclasses import dataclass

from outboard._src.client import Client, connect, embedded
from outboard._src.transport import settings
from outboard._src.workspace import Workspace
from outboard_protocol import server_extra
from outboard_protocol.errors import Error, UnavailableError

# The layers above add to these. Each is called with the record's lock held.
before_send: list[Callable[[], None]] = []
after_loss: list[Callable[[], None]] = []  # Values on the server have been found to be gone.


@dataclass(eq=False)
class _Box:
    workspace: Workspace | None = None
    client: Client | None = None  # There is one only if the program has given no workspace.


_box = _Box()


def workspace() -> Workspace:
    """Return the device's workspace. Unless one has been given, it is private to this process."""
    if _box.workspace is None:
        _box.client = _box.client or _connect()
        _box.workspace, _ = _box.client._private_workspace("torch-", _box)
    return _box.workspace


def present() -> Workspace | None:
    """Return the device's workspace if it has one yet. This never connects."""
    return _box.workspace


def is_private() -> bool:
    return _box.client is not None


def replace(workspace: Workspace | None) -> None:
    """Leave the present workspace, and end it if it is private."""
    client, _box.workspace, _box.client = _box.client, workspace, None
    if client:
        with contextlib.suppress(Error):  # Its server may have gone first.
            client.close()


def tell_of_loss() -> None:
    for callback in after_loss:
        callback()


def _connect() -> Client:
    if settings.default_address():
        return connect()
    if server_extra.missing_modules():
        raise UnavailableError(
            "the device 'outboard' needs a server: run `outboard login` with an invitation to a "
            "box, or install Outboard with its 'server' extra for a private one on this machine"
        )
    client = embedded()
    print(
        f"Outboard: you are not logged in, so the device 'outboard' is an embedded server on this "
        f"machine ({client.device_description}). To use a shared box, run `outboard login`.",
        file=sys.stderr,
    )
    return client
