"""The batching rules of products, convolutions and attention.

Each merges the examples into an axis that the primitive has already. Weights that all examples
share stay the very operands that they were. So one product reads them once, and the rules for
packed and converted weights still find them.
"""

from collections.abc import Sequence
from typing import Any

from outboard_kernels.attention import Scoring, named
from outboard_kernels.program import Convolution, Shape
from outboard_server.compiler import primitives as p
from outboard_server.compiler.batching.batch import Batch
from outboard_server.compiler.batching.rules import RULES, one_by_one
from outboard_server.compiler.maths.indexing import merge_axes
from outboard_server.compiler.primitives import Value


def _merged(x: Value, axis: int, is_minor: bool = False) -> Value:
    """Merge the first axis into an axis of the examples, in which it varies slowest or fastest."""
    return merge_axes(p.moveaxis(x, 0, axis + is_minor), axis, axis + 2)


def _parted(x: Value, size: int, shape: Shape, axis: int, is_minor: bool = False) -> Value:
    """Undo `_merged`, for `size` examples of this shape."""
    position = axis + is_minor
    return p.moveaxis(x.reshape(*shape[:position], size, *shape[position:]), position, 0)


def _matmul(batch: Batch, y: Value, a: Value, b: Value) -> Value:
    rows, columns = y.ndim - 2, y.ndim - 1
    if b not in batch:
        return _parted(_merged(batch[a], rows) @ batch[b], batch.size, y.shape, rows)
    if a not in batch:
        return _parted(batch[a] @ _merged(batch[b], columns), batch.size, y.shape, columns)
    return batch[a] @ batch[b]


def _convolution(batch: Batch, y: Value, a: Value, b: Value, *, conv: Convolution) -> Value:
    """Examples with one weight make a larger batch, and those with their own make more groups."""

    def grown(shape: Shape, axis: int) -> Shape:
        return (*shape[:axis], batch.size * shape[axis], *shape[axis + 1 :])

    gives_weight = y.primitive == "conv_weight_gradient"
    axis = int(gives_weight or b in batch)  # of the input and the output
    conv = conv._replace(input=grown(conv.input, axis), output=grown(conv.output, axis))
    if axis:
        conv = conv._replace(weight=grown(conv.weight, 0))
    second = _merged(batch.stacked(b), int(gives_weight)) if axis else batch[b]
    z = p.convolve(y.primitive, _merged(batch.stacked(a), axis), second, conv)
    return _parted(z, batch.size, y.shape, 0 if gives_weight else axis)


def _attention(
    batch: Batch, y: Value, *operands: Value, given: Sequence[str], scoring: Scoring, **params: Any
) -> Value | list[Value]:
    """Examples with the same keys become heads that share those, and others a larger batch."""
    x = named(given, operands)
    if x.draw is not None:
        return one_by_one(batch, y, *operands, **params)
    per_head = x.given.keys() & {"q", "mask", "bias"}
    as_heads = all(name in per_head for name, operand in x.given.items() if operand in batch)
    axis = int(as_heads)
    merged = [
        batch[operand]
        if as_heads and name not in per_head
        else _for_scores(batch, operand, x.q, axis, name in ("mask", "bias"))
        for name, operand in x.given.items()
    ]
    pairs = zip(p.attention(named(given, merged), scoring), params["results"], strict=True)
    return [_parted(z, batch.size, spec.shape, axis, as_heads) for z, spec in pairs]


def _attention_gradient(
    batch: Batch, y: Value, *operands: Value, given: Sequence[str], scoring: Scoring, **params: Any
) -> Value | list[Value]:
    x, specs = named(given, operands[3:]), params["results"]
    if x.draw is not None:
        return one_by_one(batch, y, *operands, **params)
    of_bias = len(specs) > 3
    broadcasting = ("mask",) if of_bias else ("mask", "bias")
    out, log_sums, g, *merged = (
        _for_scores(batch, operand, x.q, 0, name in broadcasting)
        for name, operand in zip(("out", "log_sums", "g", *given), operands, strict=True)
    )
    found = p.attention_gradient([out, log_sums], g, named(given, merged), scoring, of_bias)
    parted = [z.reshape(batch.size, x.q.shape[0], *z.shape[1:]) for z in found]
    return [
        z if z.shape[1:] == spec.shape else z.sum(1, keepdims=True)  # The bias was broadcast.
        for z, spec in zip(parted, specs, strict=True)
    ]


def _for_scores(batch: Batch, x: Value, q: Value, axis: int, may_broadcast: bool) -> Value:
    """Merge the examples into an operand's batch or heads, unless it broadcasts along those."""
    if may_broadcast and x not in batch and x.shape[axis] == 1:
        return batch[x]
    shape = (batch.size, *x.shape[:axis], q.shape[axis], *x.shape[axis + 1 :])
    return _merged(p.broadcast_to(batch[x], shape), axis, is_minor=axis == 1)


RULES.update(
    matmul=_matmul,
    conv=_convolution,
    conv_input_gradient=_convolution,
    conv_weight_gradient=_convolution,
    attention=_attention,
    attention_gradient=_attention_gradient,
)
