"""From NetDefs to the graph that a server runs."""

from collections.abc import Collection, Sequence

from outboard.caffe2._devices import device_for
from outboard.caffe2._gradients import with_requests_bound
from outboard.caffe2._nodes import graph_name, nodes_by_operator
from outboard.caffe2.caffe2_pb2 import NetDef
from outboard_protocol import graph


def translate(
    nets: Sequence[NetDef], devices: Collection[str], fed: Sequence[str], fetched: Sequence[str]
) -> graph.EncodedGraph:
    """Return one graph that takes the blobs `fed`, runs the nets, and returns those `fetched`."""
    whole = graph.Graph(
        inputs=[graph.Input(graph_name(blob)) for blob in fed],
        nodes=[node for net in nets for node in with_requests_bound(nodes_by_operator(net))],
        outputs=[graph_name(blob) for blob in fetched],
    )
    return graph.encode(whole, may_change_dtypes=True, device=device_for(nets, devices))
