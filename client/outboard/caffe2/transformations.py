"""Rewrites of a net for inference. The server does them, where the weights are."""

from collections.abc import Iterator

import numpy as np

from outboard._src.transport import transfers
from outboard.caffe2 import core, workspace
from outboard.caffe2.caffe2_pb2 import NetDef
from outboard_protocol import limits, wire
from outboard_protocol.v1 import transformations_pb2 as pb
from outboard_protocol.v1.transformations_pb2_grpc import TransformationsStub


class Transformer:
    """Each method changes a net in place, and leaves alone what it cannot change safely."""

    def FuseConvBN(self, net: core.Net | NetDef) -> None:
        """Fold each test-mode SpatialBN into the Conv before it.

        The weights must be in the workspace. The folded ones are stored there under new names.
        """
        _transform(net, pb.TRANSFORMATION_FUSE_CONV_BN)

    def AddNNPACK(self, net: core.Net | NetDef) -> None:
        """Tag the convolutions that suit NNPACK. Here an engine is a hint that changes nothing."""
        _transform(net, pb.TRANSFORMATION_ADD_NNPACK)

    def FuseNNPACKConvRelu(self, net: core.Net | NetDef) -> None:
        """Make the Relu after a tagged Conv that Conv's `activation`."""
        _transform(net, pb.TRANSFORMATION_FUSE_NNPACK_CONV_RELU)


def _transform(net: core.Net | NetDef, transformation: pb.Transformation) -> None:
    proto = net if isinstance(net, NetDef) else net.Proto()
    serialized = np.frombuffer(proto.SerializeToString(), np.uint8)
    limits.check_graph_size(serialized.size)

    def requests() -> Iterator[pb.TransformRequest]:
        yield pb.TransformRequest(transformation=transformation, net_bytes=serialized.size)
        for chunk in wire.chunks([serialized]):
            yield pb.TransformRequest(data=chunk)

    def read(responses: Iterator[pb.TransformResponse]) -> memoryview:
        header = transfers.header_of(responses)
        return transfers.download_bytes("a net", header.net_bytes, header, responses)

    # Safe to repeat: no blob is overwritten, so at worst some folded weights go unused.
    changed = workspace.current_remote().download(TransformationsStub, "Transform", requests, read)
    proto.ParseFromString(changed.tobytes())
