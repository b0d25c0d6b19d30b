"""Compares a function's gradients with finite differences."""

from collections.abc import Callable
from typing import Any

import numpy as np

from outboard._src import ops
from outboard._src.eager.tensor import Executor
from outboard._src.function import Function
from outboard._src.tensor import Tensor, executor_for
from outboard._src.tracing import trees
from outboard_protocol import wire
from outboard_protocol.errors import CheckError, InvalidArgumentError

_DIRECTIONS = 3


def check_gradients(
    function: Callable[..., Any], *inputs: Any, step: float = 1e-6, tolerance: float = 1e-5
) -> bool:
    """Return True if the gradients by all float inputs are right, or raise `CheckError`.

    It works in float64, along random directions. Every evaluation draws the same random numbers,
    and none changes the workspace.
    """
    leaves, structure = trees.flatten(inputs)
    if not isinstance(function, Function):
        executor = executor_for(leaves)
        assert isinstance(executor, Executor)
        function = Function(executor, function)
    arrays = {
        k: wire.as_array(x) for k, x in enumerate(leaves) if not isinstance(x, int | str | None)
    }
    point = {k: x.astype(np.float64) for k, x in arrays.items() if x.dtype.kind not in "biu"}
    if not point:
        raise InvalidArgumentError("check_gradients needs an input of floats")

    def total(point: dict[int, Tensor]) -> Tensor:
        arguments = (point[k] if k in point else _fixed(leaf) for k, leaf in enumerate(leaves))
        return _weighted_sum(function(*trees.unflatten(structure, arguments)))

    evaluate = function._dry_run(total)
    gradients = function._dry_run(lambda point: ops.grad(total(point), point))(point)
    names = list(trees.paths(structure, "inputs"))
    rng = np.random.default_rng(0)
    for k, x in point.items():
        for direction in rng.normal(size=(_DIRECTIONS, *x.shape)):
            ahead, behind = (
                evaluate(point | {k: np.asarray(x + s * direction)}) for s in (step, -step)
            )
            terms = gradients[k] * direction
            claimed, measured = terms.sum(), (ahead - behind) / (2 * step)
            rounding = 10 * np.finfo(np.float64).eps * abs(ahead) / step
            if not abs(claimed - measured) <= tolerance * np.abs(terms).sum() + rounding:
                raise CheckError(
                    f"along a random direction, the gradient by {names[k]} gives a slope of "
                    f"{claimed:.7g} and finite differences {measured:.7g}"
                )
    return True


def _fixed(leaf: Any) -> Any:
    return leaf if isinstance(leaf, int | str | None) else ops.asarray(leaf)


def _weighted_sum(results: Any) -> Tensor:
    """Sum the results with fixed random weights, since in a plain sum errors could cancel."""
    rng = np.random.default_rng(1)
    floats = [
        y for y in trees.flatten(results)[0] if isinstance(y, Tensor) and y.dtype.kind not in "biu"
    ]
    if not floats:
        raise InvalidArgumentError("check_gradients needs a function that gives floats")
    return ops.stack([(y * np.asarray(rng.normal(size=y.shape))).sum() for y in floats]).sum()
