"""Gradient requests, which the server expands."""

from typing import Any

from outboard._src.ops.arguments import TensorLike, invalid
from outboard._src.tensor import Tensor, apply, apply_many, name_in
from outboard._src.tracing import trees
from outboard._src.tracing.source import user_line
from outboard._src.tracing.trace import Trace, current_trace
from outboard_protocol.errors import AutogradError, quoted

__all__ = ["grad", "stop_gradient"]


def grad(target: Any, sources: Any, seed: Any = None) -> Any:
    """Return the gradient of a scalar with respect to each source, nested as the sources are.

    With a `seed` of the target's shape, it is the gradient of `sum(target * seed)`. For a list of
    targets, with a list of seeds or none, it is the gradient of their sum. A source that the target
    does not depend on gets zeros. The results can be differentiated again.
    """
    leaves, structure = trees.flatten(sources)
    is_several = isinstance(target, list | tuple)
    targets = list(target) if is_several else [target]
    seeds = [None] * len(targets) if seed is None else list(seed) if is_several else [seed]
    if len(seeds) != len(targets):
        raise invalid(f"got {len(seeds)} seeds for {len(targets)} targets")
    for value in (*targets, *leaves):
        if not isinstance(value, Tensor):
            raise invalid(f"targets and sources must be tensors, not {type(value).__name__}")
    if trace := current_trace():
        refuse_cut_paths(trace, targets, leaves)
    inputs, count = [*targets, *seeds, *leaves], len(targets)
    results = apply_many(
        "outboard.Gradient", len(leaves), *inputs, targets=count, scalar_targets=True
    )
    return trees.unflatten(structure, iter(results))


def refuse_cut_paths(trace: Trace, targets: list[Tensor], sources: list[Tensor]) -> None:
    """Raise on the mistakes that would make gradients zero, and so silently stall training."""
    ends, starts = ([name_in(trace, value) for value in values] for values in (targets, sources))
    if ends and trace.made_without_gradients.issuperset(ends):
        raise AutogradError(f"at {user_line()}: the target was made under no_grad()")
    if (blob := trace.blob_changed_since(ends, starts)) is not None:
        raise AutogradError(
            f"at {user_line()}: {quoted(blob)} may have been assigned since the target used it; "
            "take the gradient first, or compute the target again"
        )


def another_read(blob: str) -> AutogradError:
    return AutogradError(
        f"at {user_line()}: each eager read of {quoted(blob)} is a tensor of its own, and the "
        "target uses another than the source; use optimizer.gradients(loss), or a ws.function"
    )


def stop_gradient(x: TensorLike) -> Tensor:
    """Return the same value, as a tensor through which no gradient flows."""
    return apply("outboard.StopGradient", x)
