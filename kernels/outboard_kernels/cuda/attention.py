"""Lowers attention and its gradient."""

from collections.abc import Sequence

from outboard_kernels.attention import Scoring, named
from outboard_kernels.cuda import attention_blocks
from outboard_kernels.cuda.builder import Builder
from outboard_kernels.cuda.expressions import Expr
from outboard_kernels.program import Spec

PRIMITIVES = ("attention", "attention_gradient")


def build(
    builder: Builder,
    primitive: str,
    *operands: Expr,
    given: Sequence[str],
    scoring: Scoring,
    results: Sequence[Spec],
) -> Sequence[Expr]:
    x = named(given, operands[-len(given) :])
    if primitive == "attention":
        return attention_blocks.forward(builder, x, scoring, results)
    return attention_blocks.gradient(builder, operands[2], x, scoring, results)
