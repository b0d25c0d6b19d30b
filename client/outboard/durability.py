"""Recovery of a damaged workspace."""

from outboard._src.client import Client
from outboard._src.workspace import Checkpoint, Workspace

__all__ = ["Checkpoint", "recover"]


def recover(client: Client, workspace: str, checkpoint: str) -> Workspace:
    """Restore a checkpoint of a workspace that is too damaged to open, and open it."""
    Workspace(client._remote(workspace)).restore(checkpoint)
    return client.workspace(workspace)
