"""Writes a model and its blobs back to an ONNX file."""

from collections.abc import Mapping

import numpy as np
import onnx

from outboard_protocol.errors import ShapeError, quoted
from outboard_server.compiler.graph.footprint import measure_footprint
from outboard_server.compiler.metering import Meter
from outboard_server.compiler.onnx import packed, tensors
from outboard_server.compiler.onnx.model import Model
from outboard_server.compiler.onnx.weights import new_key, with_weights

_MAX_FILE_BYTES = onnx.checker.MAXIMUM_PROTOBUF - (1 << 20)  # The rest is for the tensors' framing.
_ALIGNMENT = 4096  # Data starts on a page, so that a runtime can map it.
_SMALL_BYTES = 1024  # Smaller tensors stay embedded, where onnx's shape inference can read them.


def export(
    model: Model,
    blobs: Mapping[str, np.ndarray],
    external_path: str,
    external_data: bool,
    meter: Meter,
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the pieces of the ONNX file and of its external data, without copying any blob."""
    measure_footprint(model.skeleton, onnx.ModelProto, meter)
    proto = onnx.ModelProto.FromString(model.skeleton)
    nbytes = len(model.skeleton) + sum(array.nbytes for array in blobs.values())
    external_data = external_data or nbytes > _MAX_FILE_BYTES
    meter.take(tensors.EMBEDDING_COPIES * len(model.skeleton))
    embedded: dict[bytes, np.ndarray] = {}
    pieces: list[np.ndarray] = []
    offset = 0
    for tensor in tensors.tensors_in(proto):
        meter.yield_point()
        if (blob := tensors.blob_of(tensor)) is None:
            continue
        spec_of = packed.spec_in_blob if tensor.data_type in packed.TYPES else tensors.spec_of
        array, (dtype, shape) = blobs[blob], spec_of(tensor)
        if (array.dtype, array.shape) != (dtype, shape):
            raise ShapeError(
                f"the blob {quoted(blob)} has become {array.dtype}{list(array.shape)}, and the "
                f"model declares {dtype}{list(shape)}"
            )
        array = packed.as_in_file(tensor, array, meter)
        if external_data and array.nbytes > _SMALL_BYTES:
            padding = np.zeros(-offset % _ALIGNMENT, np.uint8)
            meter.take(padding.nbytes)
            tensors.point_to(tensor, external_path, offset + padding.nbytes)
            pieces += [padding, array]
            offset += padding.nbytes + array.nbytes
        else:
            tensors.embed(tensor, key := new_key())
            embedded[key] = array.reshape(-1).view(np.uint8)
    return with_weights(proto.SerializeToString(), embedded, meter), pieces
