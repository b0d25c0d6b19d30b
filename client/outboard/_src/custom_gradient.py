"""Functions whose gradient the user has written."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from outboard._src.modes import current_modes
from outboard._src.ops.control import require_functions
from outboard._src.tensor import (
    Tensor,
    TracedTensor,
    apply,
    apply_many,
    entered,
    executor_for,
    name_in,
)
from outboard._src.tracing import trees
from outboard._src.tracing.source import user_line
from outboard._src.tracing.trace import Trace, current_trace
from outboard_protocol.errors import AutogradError, quoted
from outboard_protocol.graph import Graph, Input
from outboard_protocol.wire import Weakness


def custom_gradient(function: Callable[..., tuple[Any, Any]]) -> Callable[..., Any]:
    """Decorate a function that returns its result and a backward function, to return the result.

    The backward function takes the result's gradient, nested as the result is. It returns a
    gradient or None for each positional argument, nested as that is. Any other tensor that the
    function uses, such as a weight, gets its usual gradient. A method's `self` or `cls` does not
    count as an argument.
    """
    require_functions(function)
    signature = inspect.signature(function)
    positional = [name for name, p in signature.parameters.items() if p.kind < p.VAR_POSITIONAL]
    # A method is told by the name, since other decorators may stand between it and its class.
    first = 1 if positional[:1] in (["self"], ["cls"]) else 0

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        leaves, structure = trees.flatten(bound.args[first:])
        # The copies tell an argument from the same tensor in another place, or in a closure.
        leaves = [leaf.copy() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        arguments = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        args = trees.unflatten(structure, iter(leaves))
        names = positional[first:]
        names += (f"args[{k}]" for k in range(len(args) - len(names)))
        # The function may change the lists and dicts that it gets, so the call keeps its own.
        named = dict(zip(names, trees.unflatten(structure, iter(leaves)), strict=True))

        is_eager = bool(arguments) and not current_trace()
        with entered(executor_for(arguments)) if is_eager else contextlib.nullcontext():
            match function(*bound.args[:first], *args, **bound.kwargs):
                case (result, backward) if callable(backward):
                    is_tracked = any(x.requires_grad for x in arguments) if is_eager else arguments
                    if is_tracked and current_modes.get().tracks_gradients:
                        return _with_gradient(result, named, backward)
                    return result
            raise _misuse("the function must return its result and a backward function")

    return call


def _with_gradient(result: Any, arguments: dict[str, Any], backward: Callable[[Any], Any]) -> Any:
    """Trace the backward function, and return the result with that as its gradient."""
    leaves, structure = trees.flatten(result)
    leaves = [apply("Identity", y) if isinstance(y, np.ndarray | np.generic) else y for y in leaves]
    outputs = [y for y in leaves if isinstance(y, Tensor)]
    sources: dict[str, Tensor] = {}
    given: list[int] = []

    def trace_backward(trace: Trace, seeds: Sequence[str]) -> None:
        tensors = (TracedTensor(trace, seed) for seed in seeds)
        nested = (next(tensors) if isinstance(y, Tensor) else None for y in leaves)
        for name, x, gradient in _paired(arguments, backward(trees.unflatten(structure, nested))):
            if gradient is not None:
                given.append(len(sources))
                trace.block.graph.outputs.append(name_in(trace, gradient))
            sources[name] = x
        for blob in trace.block.blobs_assigned:
            raise _misuse(f"the backward function cannot assign the blob {quoted(blob)}")

    graph, further = (_traced if current_trace() else _eager)(outputs, trace_backward)
    operands = [*outputs, *sources.values(), *further]
    settings = {"backward": graph, "names": list(sources), "given": given}
    results = iter(apply_many("outboard.CustomGradient", len(outputs), *operands, **settings))
    return trees.unflatten(
        structure, (next(results) if isinstance(y, Tensor) else y for y in leaves)
    )


_Tracer = Callable[[Trace, Sequence[str]], None]


def _traced(outputs: Sequence[Tensor], fill: _Tracer) -> tuple[Graph, list[Tensor]]:
    """Return a graph that takes only the gradients, and sees the names around it."""
    trace = current_trace()
    assert trace
    seeds = [trace.fresh_name(like=name_in(trace, y)) for y in outputs]
    with trace.nested() as block:
        block.graph.inputs = list(map(Input, seeds))
        fill(trace, seeds)
    return block.graph, []


def _eager(outputs: Sequence[Tensor], fill: _Tracer) -> tuple[Graph, list[Tensor]]:
    """Return a graph of its own, and the eager tensors that it takes after the gradients."""
    executor = executor_for([])
    with (trace := Trace(executor.remote)).active():
        fill(trace, [trace.add_input("", y._spec(), Weakness.NONE) for y in outputs])
    return trace.graph, executor.operands_for(trace)


def _paired(arguments: dict[str, Any], returned: Any) -> Iterator[tuple[str, Tensor, Any]]:
    """Yield each tensor among the arguments with its name and its gradient."""
    values = list(arguments.values())
    # Gradients may be left out for the last arguments, if those hold no tensors.
    needed = max(k + 1 for k, value in enumerate(values) if _tensors_in(value))
    is_bare = not isinstance(returned, tuple | list) or (needed == 1 and _fits(values[0], returned))
    gradients = [returned] if is_bare else list(returned)
    if not needed <= len(gradients) <= len(values):
        raise _misuse(
            f"the backward function returns {len(gradients)} gradient(s) for the arguments "
            f"({', '.join(arguments)}); return one for each, or None in its place"
        )
    for (name, value), gradient in zip(arguments.items(), gradients, strict=False):
        if not _fits(value, gradient):
            raise _misuse(f"the gradient of {quoted(name)} is not nested as that argument is")
        yield from _leaves(name, value, gradient)


def _fits(value: Any, gradient: Any) -> bool:
    """Whether a gradient is nested as an argument is. None may stand for any part."""
    if gradient is None or not _tensors_in(value):
        return True
    parts, of_parts = _parts(value), _parts(gradient)
    return parts.keys() == of_parts.keys() and all(_fits(parts[k], of_parts[k]) for k in parts)


def _leaves(name: str, value: Any, gradient: Any) -> Iterator[tuple[str, Tensor, Any]]:
    if isinstance(value, Tensor):
        yield name, value, gradient
    for key, part in _parts(value).items():
        yield from _leaves(f"{name}[{key!r}]", part, _parts(gradient).get(key))


def _parts(tree: Any) -> dict[Any, Any]:
    if isinstance(tree, tuple | list) and not trees.is_numbers(tree):
        return dict(enumerate(tree))
    return tree if isinstance(tree, dict) else {}


def _tensors_in(tree: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in trees.flatten(tree)[0])


def _misuse(cause: str) -> AutogradError:
    return AutogradError(f"custom_gradient at {user_line()}: {cause}")
