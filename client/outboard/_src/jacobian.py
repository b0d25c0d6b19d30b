"""Jacobians, for which the server maps one backward pass over the elements of the results."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from outboard._src import modes
from outboard._src.eager.tensor import EagerTensor
from outboard._src.ops.arguments import integers, invalid, is_several
from outboard._src.ops.control import require_functions
from outboard._src.tensor import Tensor, apply, apply_many, entered, executor_for
from outboard._src.tracing import trees
from outboard._src.tracing.trace import current_trace


def jacobian(function: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """Return a function that gives this one's Jacobian with respect to a positional argument.

    A Jacobian has the axes of the result, and then those of the argument. For trees, each tensor
    of the result is replaced by a tree like the argument, or by a tuple if `argnums` is one.
    """
    require_functions(function)
    numbers = integers(argnums, "argnums")

    @functools.wraps(function, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        positions = [k % len(args) for k in numbers if -len(args) <= k < len(args)]
        if len(set(positions)) < len(numbers):
            raise invalid(f"argnums={argnums} needs distinct positions among {len(args)} arguments")
        chosen = [args[k] for k in positions]
        leaves, of_sources = trees.flatten(tuple(chosen) if is_several(argnums) else chosen[0])
        trace, everything = current_trace(), trees.flatten((args, kwargs))[0]
        with contextlib.nullcontext() if trace else entered(executor_for(everything)):
            # The copies tell an argument from the same tensor in another place, or in a closure.
            sources = [apply("outboard.Read", x) for x in leaves if x is not None]
            own = [x.requires_grad_() for x in sources if not (trace or x.requires_grad)]
            given = _nested(of_sources, leaves, iter(sources))
            replaced = dict(zip(positions, given if is_several(argnums) else [given], strict=True))
            with modes.changed(tracks_gradients=True):
                result = function(*(replaced.get(k, x) for k, x in enumerate(args)), **kwargs)
                results, of_results = trees.flatten(result)
                targets = [apply("outboard.Read", y) for y in results if y is not None]
            if not (targets and sources):
                raise invalid("a Jacobian needs a tensor among the arguments, and in the result")
            inputs, count = [*targets, *[None] * len(targets), *sources], len(targets)
            blocks = apply_many(
                "outboard.Gradient", count * len(sources), *inputs, targets=count, jacobian=True
            )
        remaining = iter(
            [x.detach() for x in blocks] if _depends_only_on(blocks[0], own) else blocks
        )
        rows = (_nested(of_sources, leaves, remaining) for _ in targets)
        return _nested(of_results, results, rows)

    return differentiated


def _nested(structure: trees.Structure, leaves: Sequence[Any], others: Iterator[Any]) -> Any:
    """Return a tree with the next of the others in place of each leaf but None."""
    return trees.unflatten(structure, (x if x is None else next(others) for x in leaves))


def _depends_only_on(block: Tensor, own: Sequence[Tensor]) -> bool:
    """Whether an eager tensor has a history, but none that leads to a leaf of the caller's."""
    if not isinstance(block, EagerTensor) or not block.requires_grad:
        return False
    return {id(leaf.tensor()) for leaf in block.leaves()} <= set(map(id, own))
