"""`blob`, which shows a blob of any readable workspace as a tensor."""

import torch

from outboard._src.workspace import Workspace
from outboard.torch._lazy import blobs, box, dtypes, record
from outboard.torch._lazy.values import Blob, Value
from outboard.torch._persist.using import require_workspace
from outboard.torch._tensors import access
from outboard_protocol import limits
from outboard_protocol.errors import BlobNotFoundError, InvalidArgumentError, quoted


def blob(workspace: Workspace, name: str) -> torch.Tensor:
    """Return a tensor on the device that reads a blob where it lies, with no copy and no charge.

    Each step reads the blob as it is then. A write makes the tensor a copy of your own.
    """
    require_workspace(workspace)
    remote, name = workspace._remote, limits.check_name(name, "blob")
    if not (spec := remote.blobs([name]).get(name)):
        raise BlobNotFoundError(f"the workspace {quoted(remote.name)} has no blob {quoted(name)}")
    with record.lock, torch.inference_mode(False):
        if remote.connection.address != box.workspace()._remote.connection.address:
            raise InvalidArgumentError(
                f"{quoted(remote.name)} is on another server than the device; first call "
                "outboard.torch.use or outboard.torch.persist with a workspace on that server"
            )
        blobs.foreign_workspaces.add(remote.path)
        value = Value(Blob(name, spec, remote.path))
        return access.as_tensor(value, dtypes.from_numpy(spec.dtype), spec.shape)
