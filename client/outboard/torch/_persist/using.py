"""`use`, which takes the device to a workspace."""

import contextlib
from collections.abc import Iterator

from outboard._src.workspace import Workspace
from outboard.torch._lazy import blobs, box, leaving, record
from outboard.torch._persist import commits
from outboard_protocol.errors import InvalidArgumentError, TracingError


def use(workspace: Workspace) -> None:
    """Have the device compute in this workspace. The tensors that exist move there."""
    with preparing(workspace):
        move_to(workspace)


@contextlib.contextmanager
def preparing(workspace: Workspace) -> Iterator[None]:
    """Check the workspace, bring the present one's blobs up to date, and hold the record's lock."""
    require_workspace(workspace)
    with record.lock:
        if record.is_nested():
            raise TracingError("call persist and use outside a recorded function")
        with contextlib.suppress(*leaving.GONE):  # The tensors that this loses keep the error.
            commits.flush()
        yield


def require_workspace(workspace: object) -> None:
    if not isinstance(workspace, Workspace):
        raise InvalidArgumentError(
            f"expected a workspace, from client.workspace(name), not a {type(workspace).__name__}"
        )


def move_to(workspace: Workspace) -> None:
    present, stays = box.present(), commits.is_here(workspace._remote)
    if present and stays and present._remote.connection is workspace._remote.connection:
        return
    has_lost = leaving.move(workspace, with_blobs=not stays)
    if not stays:
        commits.end_all()
        for storage in list(blobs.bound):
            blobs.release(storage)
    if has_lost:
        box.tell_of_loss()
