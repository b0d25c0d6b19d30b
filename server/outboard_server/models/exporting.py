"""From a model and its blobs back to an ONNX file."""

from collections.abc import Mapping

import numpy as np
import onnx

from outboard.errors import ShapeError, quoted
from outboard_kernels.cpu.memory import require_host_memory
from outboard_server.models import tensors
from outboard_server.models.model import Model

_MAX_FILE_BYTES = onnx.checker.MAXIMUM_PROTOBUF - (1 << 20)  # less the tensors' framing
_ALIGNMENT = 4096  # a page, so that a runtime can map the data
_SMALL_BYTES = 1024  # onnx's shape inference reads no external data


def export(
    model: Model, blobs: Mapping[str, np.ndarray], external_path: str, external_data: bool
) -> tuple[bytes, list[np.ndarray]]:
    """The ONNX file, and the pieces of its file of external data."""
    proto = onnx.ModelProto.FromString(model.skeleton)
    nbytes = len(model.skeleton) + sum(array.nbytes for array in blobs.values())
    external_data = external_data or nbytes > _MAX_FILE_BYTES
    if not external_data:
        require_host_memory(3 * nbytes)  # the message, protobuf's encoding of it, and the result
    pieces: list[np.ndarray] = []
    offset = 0
    for tensor in tensors.tensors_in(proto):
        if (blob := tensors.blob_of(tensor)) is None:
            continue
        array, (dtype, shape) = blobs[blob], tensors.spec_of(tensor)
        if (array.dtype, array.shape) != (dtype, shape):
            raise ShapeError(
                f"the blob {quoted(blob)} has become {array.dtype}{list(array.shape)}, and the "
                f"model declares {dtype}{list(shape)}"
            )
        if external_data and array.nbytes > _SMALL_BYTES:
            padding = np.zeros(-offset % _ALIGNMENT, np.uint8)
            tensors.point_to(tensor, external_path, offset + padding.nbytes)
            pieces += [padding, array]
            offset += padding.nbytes + array.nbytes
        else:
            tensors.embed(tensor, array)
    return proto.SerializeToString(), pieces
