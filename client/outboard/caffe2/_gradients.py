"""The Differentiate operator, which stands in a NetDef for its whole backward pass.

Its inputs are the targets, the seeds of those that have one, and the sources. Its outputs are the
sources' gradients, and then a blob of ones for each target without a seed. `seeded` has a flag for
each target, and `skip` says how many of the net's first operators to leave out.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from outboard.caffe2._blobs import BlobReference
from outboard.caffe2._nodes import flattened, graph_name, may_assign, nodes_by_operator
from outboard.caffe2._operators import CreateOperator
from outboard.caffe2._paths import HELD_CONSTANT, find_sources
from outboard.caffe2.caffe2_pb2 import NetDef, OperatorDef
from outboard_protocol import wire
from outboard_protocol.errors import GraphError, quoted
from outboard_protocol.graph import Node, walk

DIFFERENTIATE = "Differentiate"


def backward_pass(
    net: NetDef, seeds: Mapping[str, str | None], skip: int
) -> tuple[OperatorDef, dict[str, str]]:
    """Return an operator that differentiates `net` as it is now, and each gradient's name."""
    groups = nodes_by_operator(net)
    found = find_sources(flattened(groups), map(graph_name, seeds), len(flattened(groups[:skip])))
    sources = [name.removeprefix(wire.BLOB_PREFIX) for name in found]
    given = {target: seed for target, seed in seeds.items() if seed}
    ones = {target: f"{target}_autogen_grad" for target in seeds if target not in given}
    gradients = {source: f"{source}_grad" for source in sources}
    op = CreateOperator(
        DIFFERENTIATE,
        map(BlobReference, [*seeds, *given.values(), *sources]),
        map(BlobReference, [*gradients.values(), *ones.values()]),
        seeded=[target in given for target in seeds],
        skip=skip,
    )
    op.is_gradient_op = True
    return op, given | ones | gradients


def shift_skip(op: OperatorDef, offset: int) -> None:
    """Adjust a Differentiate's `skip` for `offset` operators that are put before its net's."""
    for argument in op.arg:
        if op.type == DIFFERENTIATE and argument.name == "skip":
            argument.i += offset


def with_requests_bound(groups: list[list[Node]]) -> list[Node]:
    """Flatten `nodes_by_operator`, and make each Differentiate ask for values, not blobs."""
    nodes = flattened(groups)
    bodies = (graph for node in nodes for graph in node.subgraphs)
    if any(node.operator == DIFFERENTIATE for body in bodies for node in walk(body.nodes)):
        raise GraphError("a branch or a loop cannot hold gradients; add them to the outermost net")
    before: defaultdict[int, list[Node]] = defaultdict(list)
    bound = list(nodes)
    for position, node in enumerate(nodes):
        if node.operator == DIFFERENTIATE:
            start = len(flattened(groups[: node.attributes.get("skip", 0)]))
            bound[position] = _bind(node, nodes[:position], start, before)
    if not before:
        return bound
    return _holding_constants(
        [node for position, own in enumerate(bound) for node in (*before[position], own)]
    )


def _bind(
    request: Node, forward: Sequence[Node], start: int, before: defaultdict[int, list[Node]]
) -> Node:
    """Rewrite a request, and add to `before` the nodes that name each source's value for good."""
    seeded = request.attributes.get("seeded", ())
    names = iter(request.inputs)
    targets = [next(names, "") for _ in seeded]
    seeds = [next(names, "") if has_seed else "" for has_seed in seeded]
    positions = find_sources(forward, targets, start)
    watched: list[str] = []
    for source in names:
        if source not in positions:
            raise GraphError(
                f"{DIFFERENTIATE} at {request.source}: no operator before it leads from "
                f"{quoted(source.removeprefix(wire.BLOB_PREFIX))} to a target; it must run in "
                "the net that it was added to"
            )
        watched.append(f"{wire.UNNAMED_PREFIX}{len(forward)}.{len(watched)}")
        position = positions[source]
        if start and not any(may_assign(node, source) for node in forward[start:position]):
            # The source gets a fresh value, so that the skipped operators' use of it does not
            # count.
            fresh = Node("onnx", "Identity", [source], [source], {}, request.source)
            before[start].insert(0, fresh)
        reader = forward[min(position, len(forward) - 1)]
        watch = Node("outboard", "Watch", [source], watched[-1:], {}, reader.source)
        before[position].append(watch)
    gradients, ones = request.outputs[: len(watched)], iter(request.outputs[len(watched) :])
    return request._replace(
        inputs=[*targets, *seeds, *watched],
        outputs=[*gradients, *("" if has_seed else next(ones, "") for has_seed in seeded)],
        attributes={"targets": len(targets)},
    )


def _holding_constants(nodes: Sequence[Node]) -> list[Node]:
    """Stop gradients where Caffe2 has none, such as at soft labels, though the server has."""
    result = []
    for node in nodes:
        for graph in node.subgraphs:
            graph.nodes = _holding_constants(graph.nodes)
        inputs = list(node.inputs)
        for index, name in enumerate(node.inputs):
            if name and index in HELD_CONSTANT.get(node.operator, ()):
                inputs[index] = f"constant {name.removeprefix(wire.BLOB_PREFIX)}"
                stop = Node("outboard", "StopGradient", [name], [inputs[index]], {}, node.source)
                result.append(stop)
        result.append(node._replace(inputs=inputs))
    return result
