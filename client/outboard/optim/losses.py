"""Differentiates a loss for an optimizer, traced or eagerly, and inspects how it was computed."""

from collections.abc import Sequence

import numpy as np

from outboard._src import modes, ops
from outboard._src.eager import history
from outboard._src.eager.tensor import EagerTensor
from outboard._src.ops.gradients import refuse_cut_paths
from outboard._src.tensor import Tensor, name_in
from outboard._src.tracing.source import user_line
from outboard._src.tracing.trace import current_trace
from outboard._src.workspace import Workspace
from outboard.optim.precision import widened
from outboard_protocol.errors import AutogradError, InvalidArgumentError, quoted
from outboard_protocol.graph import Node, walk


def used_float16_autocast(loss: Tensor) -> bool:
    if trace := current_trace():
        nodes = trace.specs.nodes_behind(name_in(trace, loss))
    else:
        nodes = [record.node for record in history.records_behind([_eager(loss)._source])]
    return any(node.autocast == np.float16 for node in walk(nodes))


def scaled(loss: Tensor, scale: Tensor) -> Tensor:
    if trace := current_trace():
        refuse_cut_paths(trace, [loss], [])  # After scaling, that mistake could not be seen.
    with modes.changed(tracks_gradients=True):
        return loss * scale


def gradients_of(ws: Workspace, loss: Tensor, parameters: Sequence[str]) -> dict[str, Tensor]:
    """Return, by name, the gradients of those of the parameters that the loss uses.

    In a function, only the server can tell of some uses, as in a branch that may not be taken.
    Those parameters get zeros that the operator GradientsPresent recognises.
    """
    trace = current_trace()
    if trace is None:
        return _eager_gradients(ws, _eager(loss), parameters)
    values = {name: ws[name] for name in parameters}
    gradients = ops.grad(loss, values)
    used = trace.specs.names_behind([name_in(trace, loss)])
    return {name: gradients[name] for name in parameters if name_in(trace, values[name]) in used}


def _eager(loss: Tensor) -> EagerTensor:
    if not isinstance(loss, EagerTensor):
        raise InvalidArgumentError(
            f"the loss must be a tensor, not {type(loss).__name__}; a function gives arrays, "
            "so call the optimizer inside it"
        )
    return loss


def _eager_gradients(
    ws: Workspace, loss: EagerTensor, parameters: Sequence[str]
) -> dict[str, Tensor]:
    names = set(parameters)
    if untracked := names & loss.untracked_blobs:
        raise AutogradError(
            f"at {user_line()}: the loss uses {quoted(min(untracked))} through a ws.function, "
            "whose results have no history. Put the whole step in one function, or call the "
            "layers directly; or detach() its result if no gradient is meant to pass"
        )
    leaves = [
        leaf for leaf in loss.leaves() if leaf.blob in names and leaf.held.workspace == ws.name
    ]
    if not leaves:
        raise InvalidArgumentError("the loss uses no parameter; read them with ws.parameter()")
    settings = {"targets": 1, "scalar_targets": True, "tells_presence": True}
    node = Node("outboard", "Gradient", [], [""] * (len(leaves) + 1), settings, user_line())
    executor, runner = loss._executor, loss._executor.runner
    *parts, presence = runner.differentiate(history.Record(node, [loss._source, None, *leaves]))

    # Each read of a parameter is a leaf of its own.
    sums: dict[str, Tensor] = {}
    for leaf, held, is_present in zip(leaves, parts, runner.fetch(presence), strict=True):
        if is_present:
            name, part = str(leaf.blob), EagerTensor(executor, held)
            sums[name] = widened(sums[name]) + part if name in sums else part
    return {name: sums[name] for name in parameters if name in sums}
