"""Walks along the first axis of tensors, for operators that take one step after another."""

from collections.abc import Iterator, Sequence

from outboard_protocol.errors import (
    DataDependentError,
    InvalidArgumentError,
    LimitError,
    ShapeError,
)
from outboard_server.compiler import primitives as p
from outboard_server.compiler.graph.module import Graph
from outboard_server.compiler.primitives import Value
from outboard_server.compiler.scope import Scope

# A step that is lowered by itself takes host memory that no quota counts, and far more if nothing
# is being run.
MAX_STEPS = 1_000_000
_MAX_DESCRIBED_STEPS = 10_000


def settle(scope: Scope, *values: Value) -> None:
    """Compute what is pending, unless the run only describes, which needs no data here."""
    if not scope.is_describing:
        scope.settle(*values)


def steps(tensors: Sequence[Value], scope: Scope) -> Iterator[list[Value]]:
    """Yield each tensor's first row, then each one's second, and so on.

    They are found by halving. The gradient of a slice is as large as what it was cut from, so
    cutting each from the whole would take quadratic time, and a plan for each position.
    """
    rows = tensors[0].shape[0]
    if rows > MAX_STEPS:
        raise LimitError(f"takes at most {MAX_STEPS:,} steps, and {tensors[0]} has {rows:,}")
    if rows > _MAX_DESCRIBED_STEPS and scope.is_describing:
        raise DataDependentError(f"only a run tells the shapes after {rows:,} steps")
    pending = [list(tensors)] if rows else []
    while pending:
        parts = pending.pop()
        if (count := parts[0].shape[0]) == 1:
            yield [p.squeeze(part, 0) for part in parts]
            continue
        earlier = [p.slice_along(part, 0, None, count // 2) for part in parts]
        later = [p.slice_along(part, 0, count // 2, None) for part in parts]
        settle(scope, *earlier, *later)
        pending += [later, earlier]


def nothing_collected(
    count: int, body: Graph, arguments: Sequence[Value], declared: Graph | None, scope: Scope
) -> list[Value]:
    """Return stacks of no rows, for the last `count` outputs of a body that never runs."""
    try:
        specs = scope.describe(body, arguments)[-count:]
    except InvalidArgumentError as error:  # That is no fault in a body that does not run.
        if declared is None:
            raise ShapeError(
                f"makes no trip, and only one could tell the shapes of what it collects: {error}"
            ) from None
        return scope.call(declared, [])
    return [p.full((0, *spec.shape), 0, spec.dtype) for spec in specs]


def directed(x: Value, backwards: bool) -> Value:
    return p.slice_along(x, 0, None, None, -1) if backwards else x
