"""Branches, loops and checks that depend on tensors' values."""

from collections.abc import Callable, Sequence
from typing import Any

from outboard._src.ops.arguments import TensorLike, invalid, shape_of
from outboard._src.tensor import Tensor, TracedTensor, apply, apply_many, name_in
from outboard._src.tracing import trees
from outboard._src.tracing.source import user_line
from outboard._src.tracing.trace import Trace, current_trace
from outboard_protocol.errors import DataDependentError, ShapeError, TracingError
from outboard_protocol.graph import Input, Node

__all__ = ["check", "cond", "while_loop"]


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
    _require_functions(if_true, if_false)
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
    results = iter(_assign_last(trace, blobs, names))
    return trees.unflatten(structure, (leaf if leaf is None else next(results) for leaf in leaves))


def while_loop(condition: Callable[..., TensorLike], body: Callable[..., Any], state: Any) -> Any:
    """Replace `state` with `body(state)` while `condition(state)` holds, and return the last.

    A tuple is passed as several arguments. The body must keep the state's nesting, dtypes and
    shapes. It may use any tensor in scope, and assign blobs.
    """
    _require_functions(condition, body)
    is_several = type(state) is tuple

    def call(function: Callable[..., Any], state: Any) -> Any:
        return function(*state) if is_several else function(state)

    leaves, structure = trees.flatten(state)
    trace = current_trace()
    if trace is None:
        while call(condition, state):
            state = call(body, state)
        return state

    tensors = [apply("outboard.Read", leaf) for leaf in leaves]  # This makes tensors of numbers.
    initial = [name_in(trace, tensor) for tensor in tensors]
    enters = name_in(trace, call(condition, trees.unflatten(structure, iter(tensors))))
    with trace.nested(is_loop=True) as block:
        carried = [trace.fresh_name(like=name) for name in initial]
        before = trees.unflatten(structure, (TracedTensor(trace, name) for name in carried))
        leaves, new_structure = trees.flatten(call(body, before))
        if new_structure != structure:
            raise TracingError(f"while_loop at {user_line()}: the body changes the state's nesting")
        tensors = [apply("outboard.Read", leaf) for leaf in leaves]
        goes_on = name_in(trace, call(condition, trees.unflatten(structure, iter(tensors))))
        updated = [name_in(trace, tensor) for tensor in tensors]
        blobs = list(block.blobs_assigned)
        carried += [trace.blob_at_start(blob) for blob in blobs]
        updated += block.blobs_assigned.values()
        _require_same_specs(trace, carried, updated)
        trip, went_on = trace.fresh_name(), trace.fresh_name()
        block.graph.inputs = list(map(Input, [trip, went_on, *carried]))

    initial += map(trace.read_blob, blobs)
    block.graph.nodes[:0] = [  # These bind the blobs that the body only reads.
        Node("outboard", "Watch", [trace.read_blob(blob)], [name], {})
        for blob, name in block.blobs_at_start.items()
        if blob not in blobs
    ]
    block.graph.outputs = [goes_on, *updated]
    names = trace.add_node(
        "onnx", "Loop", ["", enters, *initial], {"body": block.graph}, len(initial)
    )
    return trees.unflatten(structure, iter(_assign_last(trace, blobs, names)))


def _require_functions(*functions: Any) -> None:
    for function in functions:
        if not callable(function):
            raise invalid(f"needs a function such as `lambda: x`, not {type(function).__name__}")


def _assign_last(trace: Trace, blobs: Sequence[str], names: Sequence[str]) -> list[Tensor]:
    """Assign the last of the names to the blobs, and return the others as tensors."""
    count = len(names) - len(blobs)
    for blob, name in zip(blobs, names[count:], strict=True):
        trace.assign_blob(blob, name)
    return [TracedTensor(trace, name) for name in names[:count]]


def _require_same_specs(trace: Trace, before: Sequence[str], after: Sequence[str]) -> None:
    """Raise unless the body keeps the state's dtypes and shapes, since it is traced only once."""
    try:
        trace.specs.of_all([*before, *after])  # One round trip tells them all.
    except DataDependentError:
        for names in zip(before, after, strict=True):
            old_shape, new_shape = (_rank_and_shape(TracedTensor(trace, name)) for name in names)
            check(old_shape == new_shape, "the body of a while_loop changes the state's shape")
        return
    for names in zip(before, after, strict=True):
        old, new = (TracedTensor(trace, name) for name in names)
        if (old.dtype, shape_of(old)) != (new.dtype, shape_of(new)):
            raise ShapeError(
                f"while_loop at {user_line()}: the body turns {old.dtype}{list(old.shape)} into "
                f"{new.dtype}{list(new.shape)}"
            )


def _rank_and_shape(x: Tensor) -> Tensor:
    shape = apply("Shape", x)
    return apply("Concat", apply("Shape", shape), shape, axis=0)
