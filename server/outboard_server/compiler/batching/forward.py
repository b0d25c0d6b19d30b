"""Walks from one example's inputs to its results, applying each primitive's batching rule."""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from outboard_kernels.dtypes import INT64
from outboard_kernels.program import Spec
from outboard_server.compiler import primitives as p
from outboard_server.compiler.batching.batch import Batch
from outboard_server.compiler.batching.rules import RULES
from outboard_server.compiler.primitives import Value, current_trace
from outboard_server.compiler.rewrites.attention import as_attention

_Key = TypeVar("_Key")


def for_each_example(
    size: int, example: Callable[[Value], Mapping[_Key, Value]]
) -> dict[_Key, Value]:
    """Return a function's values for each number below `size`, stacked, and make all its checks.

    The function is called once, on a stand-in for a vector that holds the number.
    """
    start, checks = p.next_serial(), current_trace.get().checks
    index, earlier = p.stand_in(Spec(INT64, (1,))), checks.passed
    try:
        results, passed = example(index), checks.passed
    finally:
        checks.passed = earlier
    if size == 0:
        return {key: p.full((0, *y.shape), 0, y.dtype) for key, y in results.items()}
    batch = Batch(size, index=index)
    batch.values[index] = p.iota(size).reshape(size, 1)
    rebuild(batch, p.made_since(start, [*results.values(), passed]))
    stacks = {key: batch.stacked(y) for key, y in results.items()}
    checks.passed = batch[passed].min()
    return stacks


def rebuild(batch: Batch, steps: Iterable[Value]) -> None:
    """Add these values of one example, which come in order, to the batch."""
    trace = current_trace.get()
    outer = trace.origin, trace.autocast
    trace.autocast = None  # The operands of products have been rounded already.
    try:
        for step in steps:
            trace.origin = step.origin  # Errors and profiles then point at the line in the body.
            if any(operand in batch for operand in step.operands):
                _apply_rule(batch, step)
            elif step.primitive != "input" and not step.follows_extents:
                # Shared values are copied, since their order decides how long each takes memory.
                batch.values[step] = p.reapplied(step, [batch[x] for x in step.operands])
    finally:  # If a batched value is past a limit, lowering goes on example by example.
        trace.origin, trace.autocast = outer


def _apply_rule(batch: Batch, y: Value) -> None:
    start = p.next_serial()
    # Batching may move the axes of spelled-out attention, after which no rule would know it.
    if y.primitive == "matmul" and (fused := as_attention(y, lambda x: x.is_watched)) is not None:
        rebuild(batch, p.made_since(start, [fused]))
        made: Value | list[Value] = batch[fused]
    else:
        made = RULES[y.primitive](batch, y, *y.operands, **y.params)
    if isinstance(made, Value):
        batch.values[y] = made
    else:
        batch.results[y] = made
    if y.recomputed_in:
        for value in p.made_since(start, [made] if isinstance(made, Value) else made):
            value.recomputed_in = y.recomputed_in
