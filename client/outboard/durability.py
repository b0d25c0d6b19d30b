"""Recovery of a damaged workspace."""

from outboard._src.client import Client
from outboard._src.durability import Checkpoint, _call, _named
from outboard._src.workspace import Workspace

__all__ = ["Checkpoint", "recover"]


def recover(client: Client, workspace: str, checkpoint: str) -> Workspace:
    """Restore a checkpoint of a workspace that is too damaged to open, and open it."""
    _call(client._remote(workspace), "RestoreCheckpoint", _named(checkpoint))
    return client.workspace(workspace)
