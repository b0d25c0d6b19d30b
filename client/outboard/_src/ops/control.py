"""Branches and checks that depend on tensors' values, and recomputation."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from outboard._src.ops.arguments import TensorLike, invalid
from outboard._src.tensor import Tensor, TracedTensor, apply_many, name_in
from outboard._src.tracing import trees
from outboard._src.tracing.source import user_line
from outboard._src.tracing.trace import Trace, current_trace
from outboard_protocol.errors import TracingError

__all__ = ["check", "cond", "recompute"]

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def check(condition: TensorLike, message: str = "a check failed") -> None:
    """Fail the step, so that it changes nothing, unless every element of the condition is true."""
    apply_many("outboard.Check", 0, condition, message=str(message))


def cond(
    predicate: TensorLike,
    if_true: Callable[..., Any],
    if_false: Callable[..., Any] = lambda *_: None,
    *operands: Any,
) -> Any:
    """Return `if_true(*operands)` or `if_false(*operands)`. Only the chosen one runs.

    Both must nest their results alike. They may use any tensor in scope, and assign blobs.
    """
    require_functions(if_true, if_false)
    trace = current_trace()
    if trace is None or not isinstance(predicate, Tensor):
        return (if_true if predicate else if_false)(*operands)
    condition = name_in(trace, predicate)
    blocks, structures = [], []
    for branch in (if_true, if_false):
        with trace.nested() as block:
            leaves, structure = trees.flatten(branch(*operands))
            block.graph.outputs = [name_in(trace, leaf) for leaf in leaves if leaf is not None]
        blocks.append(block)
        structures.append((structure, [leaf is None for leaf in leaves]))
    if structures[0] != structures[1]:
        raise TracingError(f"cond at {user_line()}: the branches' results are not nested alike")

    blobs = list(blocks[0].blobs_assigned | blocks[1].blobs_assigned)
    for block in blocks:
        block.graph.outputs += [block.blobs_assigned.get(b) or trace.read_blob(b) for b in blobs]
    branches = {"then_branch": blocks[0].graph, "else_branch": blocks[1].graph}
    names = trace.add_node("onnx", "If", [condition], branches, len(blocks[0].graph.outputs))
    results = iter(assign_last(trace, blobs, names))
    return trees.unflatten(structure, (leaf if leaf is None else next(results) for leaf in leaves))


def recompute(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Return a function like this one, of which a gradient keeps only the inputs and the results.

    The gradient computes the other values again when it needs them, with the same random draws.
    """
    require_functions(function)

    @functools.wraps(function, updated=())
    def recomputed(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        trace = current_trace()
        if trace is None:
            return function(*args, **kwargs)
        with trace.nested() as block:
            leaves, structure = trees.flatten(function(*args, **kwargs))
            tensors = [name_in(trace, leaf) for leaf in leaves if isinstance(leaf, Tensor)]
        block.graph.outputs = outputs = [*tensors, *block.blobs_assigned.values()]
        names = trace.add_node("outboard", "Recompute", [], {"body": block.graph}, len(outputs))
        results = iter(assign_last(trace, list(block.blobs_assigned), names))
        leaves = [next(results) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        return trees.unflatten(structure, iter(leaves))

    return recomputed


def require_functions(*functions: Any) -> None:
    for function in functions:
        if not callable(function):
            raise invalid(f"needs a function such as `lambda: x`, not {type(function).__name__}")


def assign_last(trace: Trace, blobs: Sequence[str], names: Sequence[str]) -> list[Tensor]:
    """Assign the last of the names to the blobs, and return the others as tensors."""
    count = len(names) - len(blobs)
    for blob, name in zip(blobs, names[count:], strict=True):
        trace.assign_blob(blob, name)
    return [TracedTensor(trace, name) for name in names[:count]]
