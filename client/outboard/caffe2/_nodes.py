"""Turns a NetDef's operators into the nodes of a graph.

A blob's name gets the prefix "@". A Do is replaced by its operators, whose names either stand for
outer ones or are local to the run.
"""

import itertools
import re
from collections.abc import Callable
from typing import Any

from outboard.caffe2._arguments import arguments_of
from outboard.caffe2.caffe2_pb2 import NetDef, OperatorDef
from outboard_protocol import wire
from outboard_protocol.errors import GraphError, InvalidArgumentError, quoted
from outboard_protocol.graph import Graph, Node, walk

DOMAIN = "caffe2"

_Rename = Callable[[str], str]
_PLACE = re.compile(r"[^\n]{1,80}:\d+")  # Caffe2 itself may put a whole stack in `debug_info`.
_NOT_BACKWARD = ("StopGradient", "ZeroGradient", "ScaleGradient")


def graph_name(blob: str) -> str:
    return wire.BLOB_PREFIX + blob if blob else ""


def nodes_by_operator(net: NetDef) -> list[list[Node]]:
    """Return, for each of a net's operators, the nodes that stand for it."""
    return _Converter().net(net, graph_name, None)


def flattened(groups: list[list[Node]]) -> list[Node]:
    return list(itertools.chain.from_iterable(groups))


def may_assign(node: Node, name: str) -> bool:
    return any(name in inner.outputs for inner in walk([node]))


class _Converter:
    def __init__(self) -> None:
        self._scopes = itertools.count(1)

    def net(self, net: NetDef, rename: _Rename, seed: int | None) -> list[list[Node]]:
        seed = _random_seed(net, seed)
        return [
            self._operator(op, _source(net, position), rename, _random_seed(op, seed))
            for position, op in enumerate(net.op)
        ]

    def _operator(
        self, op: OperatorDef, source: str, rename: _Rename, seed: int | None
    ) -> list[Node]:
        origin = f"{op.type} at {source}"
        if op.type.endswith("Gradient") and op.type not in _NOT_BACKWARD:
            raise GraphError(
                f"{origin}: Caffe2's own gradient operators do not run here; load the forward "
                "net, and differentiate it with net.AddGradientOperators"
            )
        try:
            attributes = arguments_of(op)
        except InvalidArgumentError as error:
            raise type(error)(f"{origin}: {error}") from None
        inputs, outputs = list(map(rename, op.input)), list(map(rename, op.output))

        def body(name: str, names: _Rename = rename) -> Graph:
            subnet = attributes.pop(name, None)
            if not isinstance(subnet, NetDef):
                raise GraphError(f"{origin}: the argument {name!r} must be a net")
            return Graph(nodes=flattened(self.net(subnet, names, seed)))

        # The other inputs and outputs of If and While only repeat what their nets use.
        match op.type:
            case "CreateScope":
                return []
            case "Do":
                outer = inputs[:-1] + outputs[:-1]  # The last of each is from CreateScope.
                return body("net", self._inner_names(outer, attributes, origin)).nodes
            case "If":
                attributes["then_net"] = body("then_net")
                attributes["else_net"] = body("else_net") if "else_net" in attributes else Graph()
                inputs, outputs = inputs[:1], []
            case "While":
                attributes["loop_net"] = body("loop_net")
                attributes["cond_net"] = body("cond_net") if "cond_net" in attributes else Graph()
                attributes["cond_net"].outputs = inputs[:1]
                inputs, outputs = [], []
            case _:
                attributes.setdefault("seed", seed)
        return [Node(DOMAIN, op.type, inputs, outputs, attributes, source)]

    def _inner_names(self, mentioned: list[str], arguments: dict[str, Any], origin: str) -> _Rename:
        """Return a Do's renaming. It binds inner names to positions in its inputs and outputs."""
        outer = dict(enumerate(mentioned))
        inner, positions = arguments.get("inner_blobs", ()), arguments.get("outer_blobs_idx", ())
        try:
            bound = {name: outer[at] for name, at in zip(inner, positions, strict=True)}
        except (KeyError, TypeError, ValueError):
            raise GraphError(
                f"{origin}: outer_blobs_idx must give each of inner_blobs a position among the "
                f"operator's {len(outer)} blobs"
            ) from None
        prefix = f"scope {next(self._scopes)}/"
        return lambda name: name and bound.get(name, prefix + name)


def _random_seed(message: NetDef | OperatorDef, outer: int | None) -> int | None:
    option = message.device_option
    return option.random_seed if option.HasField("random_seed") else outer


def _source(net: NetDef, position: int) -> str:
    """Return an operator's place for messages, such as "train.py:14 (operator 3 of 'lenet')"."""
    in_net = f"operator {position} of {quoted(net.name)}" if net.name else ""
    line = net.op[position].debug_info
    if not _PLACE.fullmatch(line):
        return in_net or f"operator {position}"
    return f"{line} ({in_net})" if in_net else line
