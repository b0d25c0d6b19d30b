"""Finds the blobs that a gradient reaches, from names alone."""

from collections.abc import Iterable, Sequence

from outboard.caffe2._nodes import may_assign
from outboard_protocol import wire
from outboard_protocol.graph import Node

# These operators, and the fills, pass no gradient to any input.
_OPAQUE = {
    "StopGradient", "ZeroGradient", "Accuracy", "Iter", "AtomicIter", "LearningRate", "EQ", "NE",
    "LT", "LE", "GT", "GE", "IsNaN", "And", "Or", "Xor", "Not", "BitwiseAnd", "BitwiseOr",
    "BitwiseXor", "ArgMax", "ArgMin", "OneHot", "Range", "Shape", "Size", "LengthsToRanges",
    "LengthsToSegmentIds", "LengthsToShape", "SegmentIdsToLengths",
}  # fmt: skip

# Caffe2 holds the float inputs at these positions constant: targets, weights and statistics.
HELD_CONSTANT: dict[str, tuple[int, ...]] = {
    "CrossEntropy": (1,),
    "RoIAlign": (1,),
    "SigmoidCrossEntropyWithLogits": (1,),
    "SoftmaxWithLoss": (1, 2),
    "SpatialBN": (3, 4),
    "UpsampleBilinear": (1,),
    "ResizeNearest": (1,),
    "WeightedSigmoidCrossEntropyWithLogits": (1, 2),
}

# The inputs at these positions have no gradient: labels, indices, lengths, masks and shapes.
_DISCRETE: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("Conditional", "PackSegments", "UnpackSegments", "Where"), (0,)),
    **dict.fromkeys(("BatchGather", "BooleanMask", "Gather", "LabelCrossEntropy"), (1,)),
    **dict.fromkeys(("Expand", "Reshape", "ResizeLike", "Split", "TopK"), (1,)),
    **dict.fromkeys(("LengthsMax", "LengthsMean", "LengthsSum", "LengthsTile"), (1,)),
    **dict.fromkeys(("ReduceBackMax", "ReduceBackMean", "ReduceBackSum"), (1,)),
    **dict.fromkeys(("ReduceFrontMax", "ReduceFrontMean", "ReduceFrontSum"), (1,)),
    **dict.fromkeys(("SortedSegmentMean", "SortedSegmentSum", "ScatterAssign"), (1,)),
    **dict.fromkeys(("UnsortedSegmentMean", "UnsortedSegmentSum"), (1,)),
    **dict.fromkeys(("Slice", "SparseLengthsMean", "SparseLengthsSum", "Tile"), (1, 2)),
    **dict.fromkeys(("LengthsWeightedSum", "MarginRankingCriterion", "ScatterWeightedSum"), (2,)),
    "SparseLengthsWeightedSum": (2, 3),
    "SparseToDense": (0, 2),
}

# A name is live if its present value leads to a target. Within a branch or a loop, each is mapped
# to whether something in there reads that value, rather than only passing it through.
_Live = dict[str, bool]


def find_sources(nodes: Sequence[Node], targets: Iterable[str], start: int) -> dict[str, int]:
    """Return the blobs on a path to the targets through `nodes[start:]`.

    Each is mapped to the position of a node before which it holds its earliest value on a path.
    """
    live = dict.fromkeys(targets, False)
    sources: dict[str, int] = {}
    for position in reversed(range(start, len(nodes))):
        node = nodes[position]
        for name in live.keys() & sources.keys() & set(node.outputs):
            sources[name] = position + 1
            if name in node.inputs:  # An update in place counts only if it passes the gradient on.
                del sources[name]
        live = _live_before(node, live)
        for name in [name for name, is_read in live.items() if is_read]:
            sources[name], live[name] = position, False
    return {
        name: position
        for name, position in reversed(sources.items())
        if name.startswith(wire.BLOB_PREFIX) and not _may_be_missing(name, nodes, position)
    }


def _live_before(node: Node, live: _Live) -> _Live:
    """Return the names that are live before a node. The result may be `live`, changed in place."""
    if node.operator == "If":
        return _merged(*(_live_before_all(branch.nodes, live) for branch in node.subgraphs))
    if node.operator == "While":
        condition, body = node.attributes["cond_net"].nodes, node.attributes["loop_net"].nodes
        before = _live_before_all(condition, live)
        while True:  # Add one more trip, until that changes nothing.
            longer = _live_before_all(condition, _merged(live, _live_before_all(body, before)))
            if longer == before:
                return before
            before = longer
    if any(name in live for name in node.outputs):
        for name in node.outputs:
            live.pop(name, None)
        live.update(dict.fromkeys(_differentiable_inputs(node), True))
    return live


def _live_before_all(nodes: Sequence[Node], live: _Live) -> _Live:
    live = dict(live)
    for node in reversed(nodes):
        live = _live_before(node, live)
    return live


def _merged(first: _Live, second: _Live) -> _Live:
    return {name: first.get(name, False) or second.get(name, False) for name in first | second}


def _differentiable_inputs(node: Node) -> list[str]:
    if node.operator in _OPAQUE or node.operator.endswith("Fill"):
        return []
    blocked = HELD_CONSTANT.get(node.operator, ()) + _DISCRETE.get(node.operator, ())
    return [name for index, name in enumerate(node.inputs) if name and index not in blocked]


def _may_be_missing(name: str, nodes: Sequence[Node], position: int) -> bool:
    """Return whether, up to this position, only a branch or a loop may have made the blob."""
    if position == len(nodes) or not nodes[position].subgraphs:
        return False
    earlier = nodes[:position]
    if any(name in (*node.inputs, *node.outputs) for node in earlier):
        return False
    return any(may_assign(node, name) for node in earlier)
