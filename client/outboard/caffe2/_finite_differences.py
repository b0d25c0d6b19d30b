"""Central differences for every element of an input, in a number of calls that does not grow."""

from collections.abc import Mapping, Sequence

import numpy as np

from outboard.caffe2 import core, workspace
from outboard.caffe2.caffe2_pb2 import NetDef
from outboard_protocol.caffe2 import dataflow
from outboard_protocol.errors import DtypeError, quoted

_SCOPE = "finite_differences"


def estimate_gradient(
    net: NetDef,
    inputs: Mapping[str, np.ndarray],
    name: str,
    outputs: Sequence[str],
    step: float,
    squared: bool,
) -> np.ndarray:
    """Estimate the gradient by `inputs[name]` of the outputs' sum, or of half their squares."""
    x = inputs[name]
    if x.dtype.kind in "biu":
        raise DtypeError(f"{quoted(name)} is {x.dtype}, and only floats have gradients")
    if x.size == 0:
        return np.zeros_like(x)
    above, below = (x + step).astype(x.dtype), (x - step).astype(x.dtype)
    overwritten = {name, *(blob for op in net.op for blob in dataflow.writes(op))} & set(inputs)
    feeds = {_original(blob) if blob in overwritten else blob: v for blob, v in inputs.items()}
    feeds[f"{_SCOPE}/positions"] = np.arange(x.size).reshape(x.shape)
    feeds[f"{_SCOPE}/losses"] = np.zeros(x.size)
    losses = []
    with workspace.ScratchWorkspace():
        for blob, value in feeds.items():
            workspace.FeedBlob(blob, value)
        probe = _probe(net, name, sorted(overwritten), outputs, squared)
        workspace.CreateNet(probe)
        for moved in (above, below):
            workspace.FeedBlob(f"{_SCOPE}/moved", moved)
            workspace.FeedBlob(f"{_SCOPE}/index", np.zeros((), np.int64))
            workspace.RunNet(probe, x.size)
            losses.append(workspace.FetchBlob(f"{_SCOPE}/losses").reshape(x.shape))
    # Rounding has changed the step size, so divide by the distance that was really moved.
    slope = (losses[0] - losses[1]) / (above.astype(np.float64) - below.astype(np.float64))
    return np.asarray(slope / 2 if squared else slope, x.dtype)


def _probe(
    net: NetDef, name: str, overwritten: Sequence[str], outputs: Sequence[str], squared: bool
) -> core.Net:
    """Wrap `net` so that its nth run moves the nth element, and records the nth loss."""
    probe, blob = core.Net(_SCOPE), core.BlobReference
    if net.HasField("device_option"):
        probe.Proto().device_option.CopyFrom(net.device_option)
    with core.NameScope(_SCOPE, reset=True):
        for other in overwritten:
            probe.Copy(blob(_original(other)), blob(other))
        is_moved = probe.EQ(["positions", "index"], "is_moved")
        probe.Where([is_moved, "moved", blob(name)], blob(name))
        probe.Proto().op.extend(net.op)
        # The sum is in float64, or its rounding would drown one element's share.
        terms = [probe.Cast(blob(output), to=core.DataType.DOUBLE) for output in outputs]
        loss = probe.Sum([probe.SumElements(probe.Sqr(t) if squared else t) for t in terms])
        slot = [probe.FlattenToVec(scalar) for scalar in ("index", loss)]
        probe.ScatterAssign(["losses", *slot], "losses")
        one = probe.ConstantFill([], "one", shape=[], value=1, dtype=core.DataType.INT64)
        probe.Add(["index", one], "index")
    return probe


def _original(name: str) -> str:
    return f"{_SCOPE}/original/{name}"
