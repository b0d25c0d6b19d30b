"""`vmap`, which traces a function for one example, and has the server apply it to many."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from outboard._src.ops.arguments import integer, invalid
from outboard._src.ops.control import require_functions
from outboard._src.ops.creation import asarray
from outboard._src.ops.gradients import another_read
from outboard._src.ops.shapes import moveaxis
from outboard._src.tensor import (
    Executor,
    Tensor,
    TracedTensor,
    apply_many,
    entered,
    executor_for,
    name_in,
)
from outboard._src.tracing import trees
from outboard._src.tracing.source import user_line
from outboard._src.tracing.trace import Trace, current_trace
from outboard_protocol.errors import DataDependentError, TracingError, quoted
from outboard_protocol.graph import Input, Node, walk

__all__ = ["vmap"]


def vmap(function: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """Return a function that applies this one to each example, and stacks the results.

    `in_axes` says along which axis each positional argument has its examples, or is None for one
    that they all share. It is one axis for all, or is nested as the arguments are, to any depth.
    Keyword arguments are mapped along their first axis. `out_axes` places the results' new axis.
    """
    require_functions(function)
    positional = tuple(in_axes) if isinstance(in_axes, list) else in_axes

    @functools.wraps(function, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        _check_keywords(positional, args, kwargs)
        leaves, structure = trees.flatten((args, kwargs))
        axes = [*_axes(positional, args, "in_axes"), *_axes(0, kwargs, "in_axes")]
        axes = [None if leaf is None else axis for leaf, axis in zip(leaves, axes, strict=True)]
        if all(axis is None for axis in axes):
            raise invalid("vmap needs an argument to map, and in_axes names none")

        def on_leaves(*leaves: Any) -> Any:
            args, kwargs = trees.unflatten(structure, iter(leaves))
            return function(*args, **kwargs)

        def traced(trace: Trace, leaves: list[Any]) -> Any:
            return _with_axes_at(_traced(trace, on_leaves, leaves, axes), out_axes)

        if trace := current_trace():
            return traced(trace, leaves)
        with entered(executor := executor_for(leaves)):
            leaves = [asarray(x) if isinstance(x, np.ndarray) else x for x in leaves]
            return _run_once(executor, lambda trace: traced(trace, leaves))

    return mapped


def _check_keywords(in_axes: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Explain the mistakes of a caller who expects `in_axes` to cover keyword arguments."""
    if kwargs and isinstance(in_axes, tuple) and len(in_axes) > len(args):
        raise invalid(
            f"vmap's in_axes has {len(in_axes)} entries for {len(args)} positional argument(s), "
            f"and does not cover keywords; pass {', '.join(map(quoted, kwargs))} by position"
        )
    for name, value in kwargs.items():
        if not all(x is None or _may_have_axis(x) for x in trees.flatten(value)[0]):
            raise invalid(
                f"vmap maps the keyword argument {quoted(name)} along its first axis, and it has "
                "none; to share it, pass it by position with None in in_axes, or bind it with "
                "functools.partial"
            )


def _may_have_axis(x: Any) -> bool:
    try:
        return bool(x.ndim if isinstance(x, Tensor) else np.ndim(x))
    except DataDependentError:  # Only the run will know its shape.
        return True


def _axes(axes: Any, tree: Any, what: str) -> Iterator[int | None]:
    """Yield an axis for each leaf of a tree. An axis in place of a branch holds for all of it."""
    if not isinstance(axes, tuple | list | dict):
        axis = None if axes is None else integer(axes, f"an axis in {what}")
        yield from [axis] * len(trees.flatten(tree)[0])
        return
    if isinstance(axes, dict):
        is_alike = isinstance(tree, dict) and axes.keys() == tree.keys()
    else:
        is_branch = isinstance(tree, tuple | list) and not trees.is_numbers(tree)
        is_alike = is_branch and len(axes) == len(tree)
    if not is_alike:
        raise invalid(f"vmap's {what} has {axes!r} for a {_described(tree)}")
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield from _axes(axes[key], tree[key], what)


def _described(tree: Any) -> str:
    if isinstance(tree, dict):
        return f"dict with the keys {list(tree)}"
    kind = type(tree).__name__
    return f"{kind} of {len(tree)}" if isinstance(tree, tuple | list) else kind


def _traced(
    trace: Trace, function: Callable[..., Any], leaves: list[Any], axes: list[int | None]
) -> Any:
    """Add the node. The function gets the arguments that are not mapped just as they are."""
    mapped = {k: axis for k, axis in enumerate(axes) if axis is not None}
    inputs = [name_in(trace, leaves[k]) for k in mapped]
    rows = {k: trace.fresh_name() for k in mapped}
    for name, (k, axis) in zip(inputs, mapped.items(), strict=True):
        operands = [name, trace.literal(np.array([axis], np.int64))]
        # This node has an example's spec, even if there is none.
        trace.specs.note_node(Node("onnx", "ReduceMax", operands, [rows[k]], {"keepdims": 0}))
    with trace.nested() as block:
        block.graph.inputs = list(map(Input, rows.values()))
        example = (TracedTensor(trace, rows[k]) if k in rows else x for k, x in enumerate(leaves))
        results, structure = trees.flatten(function(*example))
        block.graph.outputs = [name_in(trace, y) for y in results if y is not None]
    for blob in block.blobs_assigned:
        raise TracingError(
            f"vmap at {user_line()}: each example would assign the blob {quoted(blob)}; "
            "return its value instead"
        )
    settings = {"body": block.graph, "in_axes": list(mapped.values())}
    names = iter(trace.add_node("outboard", "Vmap", inputs, settings, len(block.graph.outputs)))
    stacks = (y if y is None else TracedTensor(trace, next(names)) for y in results)
    return trees.unflatten(structure, stacks)


def _with_axes_at(result: Any, out_axes: Any) -> Any:
    leaves, structure = trees.flatten(result)
    axes = list(_axes(out_axes, result, "out_axes"))
    pairs = list(zip(leaves, axes, strict=True))
    if any(axis is None and y is not None for y, axis in pairs):
        raise invalid("vmap gives each result an axis, so out_axes cannot be None")
    moved = (moveaxis(y, 0, axis) if axis and y is not None else y for y, axis in pairs)
    return trees.unflatten(structure, moved)


def _run_once(executor: Executor, function: Callable[[Trace], Any]) -> Any:
    """Trace a function, and run its graph as one eager operation."""
    with (trace := Trace(executor.remote)).active():
        leaves, structure = trees.flatten(function(trace))
        trace.graph.outputs = names = [name_in(trace, y) for y in leaves if y is not None]
    operands = executor.operands_for(trace)
    # A gradient with respect to a captured tensor may have to pass through the others' histories.
    requests = (node for node in walk(trace.graph.nodes) if node.operator == "Gradient")
    asked = {name for node in requests for name in node.inputs}
    tracked = [x for x, name in trace.captured.items() if name in asked and x.requires_grad]
    for blob in trace.parameters.intersection(x.blob for x in tracked):
        raise another_read(blob)
    settings = {"body": trace.graph, "aliases": bool(tracked) or None}
    outputs = iter(apply_many("outboard.Call", len(names), *operands, **settings))
    return trees.unflatten(structure, (y if y is None else next(outputs) for y in leaves))
