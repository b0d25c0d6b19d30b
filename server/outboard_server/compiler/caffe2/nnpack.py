"""Caffe2's NNPACK passes. The engine tag chooses no kernel here; it only travels with the net."""

from outboard_protocol.caffe2.caffe2_pb2 import NetDef, OperatorDef
from outboard_server.compiler.caffe2.rewriting import Blobs, NewBlobs, Rewriter, argument
from outboard_server.compiler.metering import Meter


def add_nnpack(net: NetDef, blobs: Blobs, meter: Meter) -> NewBlobs:
    for op in filter(_suits_nnpack, net.op):
        meter.yield_point()
        op.engine = "NNPACK"
    return {}


def fuse_nnpack_conv_relu(net: NetDef, blobs: Blobs, meter: Meter) -> NewBlobs:
    rewriter = Rewriter(net, blobs)
    for position in rewriter.positions({"Conv"}):
        meter.yield_point()
        conv = net.op[position]
        if conv.engine != "NNPACK" or argument(conv, "activation") or not _suits_nnpack(conv):
            continue
        follower = rewriter.follower(position)
        if follower is None or net.op[follower].type != "Relu":
            continue
        # NNPACK cannot run in place. The input is renamed if possible, since nobody can fetch it.
        result = net.op[follower].output[0]
        if result in conv.input and not (
            rewriter.rename_input(position, result, "input")
            or rewriter.rename_output(follower, "relu")
        ):
            continue
        net.op[rewriter.merge(position, follower)].arg.add(name="activation", s=b"Relu")
    rewriter.finish()
    return {}


def _suits_nnpack(op: OperatorDef) -> bool:
    """Return whether this is a 2-D NCHW Conv with a bias, no stride and no 1-by-n window."""
    if op.type != "Conv" or len(op.input) != 3 or argument(op, "order", b"NCHW") != b"NCHW":
        return False
    kernel = _per_axis(op, "kernel", None)
    if len(kernel) != 2 or None in kernel:
        return False
    return kernel.count(1) != 1 and _per_axis(op, "stride", 1) == [1, 1]


def _per_axis(op: OperatorDef, name: str, default: int | None) -> list[object]:
    """Return a setting that is spelled like `kernels`, `kernel`, or `kernel_h` and `kernel_w`."""
    if isinstance(sizes := argument(op, f"{name}s"), list):
        return sizes
    both = argument(op, name, default)
    return [argument(op, f"{name}_{axis}", both) for axis in "hw"]
