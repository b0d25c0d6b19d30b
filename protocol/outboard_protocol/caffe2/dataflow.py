"""Which blobs an operator may read and write, counting those of its subnets."""

from collections.abc import Iterator

from outboard_protocol.caffe2.caffe2_pb2 import NetDef, OperatorDef


def subnets(op: OperatorDef) -> Iterator[NetDef]:
    for argument in op.arg:
        if argument.HasField("n"):
            yield argument.n
        yield from argument.nets


def reads(op: OperatorDef) -> set[str]:
    return {name for inner in _nested(op) for name in (*inner.input, *inner.control_input)}


def writes(op: OperatorDef) -> set[str]:
    return {name for inner in _nested(op) for name in inner.output}


def _nested(op: OperatorDef) -> Iterator[OperatorDef]:
    yield op
    for net in subnets(op):
        for inner in net.op:
            yield from _nested(inner)
