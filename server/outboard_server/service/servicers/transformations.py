"""The RPC of protos/outboard/v1/transformations.proto."""

from collections.abc import AsyncIterator, Callable

import numpy as np
from google.protobuf.message import DecodeError

from outboard_protocol import limits, wire
from outboard_protocol.caffe2.caffe2_pb2 import NetDef
from outboard_protocol.errors import GraphError, InvalidArgumentError, LimitError
from outboard_protocol.v1 import transformations_pb2 as pb
from outboard_protocol.v1.graph_pb2 import DTYPE_UINT8, TensorSpec
from outboard_server.compiler.caffe2.conv_bn import fuse_conv_bn
from outboard_server.compiler.caffe2.nnpack import add_nnpack, fuse_nnpack_conv_relu
from outboard_server.compiler.caffe2.rewriting import Blobs, NewBlobs
from outboard_server.compiler.graph.footprint import measure_footprint
from outboard_server.compiler.metering import Meter
from outboard_server.execution.scheduling.callers import current_caller
from outboard_server.service.call import Call
from outboard_server.service.servicer import Servicer
from outboard_server.service.transfers import header_of
from outboard_server.state.changes import feeding
from outboard_server.state.workspace import Workspace

_Rewrite = Callable[[NetDef, Blobs, Meter], NewBlobs]

# A rewrite needs memory for the tables in which it looks names up, and for copies of the net.
_BYTES_PER_STRING, _COPIES = 300, 4

_REWRITES: dict[int, _Rewrite] = {
    pb.TRANSFORMATION_FUSE_CONV_BN: fuse_conv_bn,
    pb.TRANSFORMATION_ADD_NNPACK: add_nnpack,
    pb.TRANSFORMATION_FUSE_NNPACK_CONV_RELU: fuse_nnpack_conv_relu,
}


class Transformations(Servicer):
    descriptor = pb.DESCRIPTOR.services_by_name["Transformations"]

    async def Transform(self, requests: AsyncIterator[pb.TransformRequest], call: Call) -> None:
        uploads = call.uploads()
        header = await header_of(requests)
        rewrite = _REWRITES.get(header.transformation)
        if rewrite is None:
            raise InvalidArgumentError(f"there is no transformation {header.transformation}")
        limits.check_graph_size(header.net_bytes)
        as_bytes = TensorSpec(dtype=DTYPE_UINT8, shape=[header.net_bytes])
        (given,) = await uploads.tensors([as_bytes], header, requests)

        async def transform(workspace: Workspace) -> np.ndarray:
            net = await self.runtime.workers.in_order(
                workspace, lambda: _apply(rewrite, given, workspace)
            )
            call.report_revision(workspace)
            return net

        changed = await call.using("change", transform)
        await call.write(pb.TransformResponse(net_bytes=changed.size))
        for chunk in wire.chunks([changed]):
            await call.write(pb.TransformResponse(data=chunk))


def _apply(rewrite: _Rewrite, serialized: np.ndarray, workspace: Workspace) -> np.ndarray:
    caller = current_caller.get()
    with caller.metering("transforming the net") as meter:
        footprint = measure_footprint(serialized.data, NetDef, meter)
        meter.take(_BYTES_PER_STRING * footprint.strings + _COPIES * serialized.size)
        try:
            net = NetDef.FromString(serialized.tobytes())
        except DecodeError as error:
            raise GraphError(f"the net is not a NetDef: {error}") from None
        if len(net.op) > limits.MAX_GRAPH_NODES:
            raise LimitError(f"the net has more than {limits.MAX_GRAPH_NODES:,} operators")
        if new_blobs := rewrite(net, workspace.contents.blobs, meter):
            workspace.apply(feeding(new_blobs))
        changed = np.frombuffer(net.SerializeToString(), np.uint8)
    caller.charge(changed.nbytes)  # The rewrite has committed, so this may no longer be refused.
    return changed
