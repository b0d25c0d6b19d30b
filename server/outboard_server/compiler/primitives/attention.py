"""Attention and its gradient, which `outboard_kernels.attention` defines."""

from outboard_kernels.attention import Operands, Scoring
from outboard_kernels.dtypes import computed_in
from outboard_kernels.program import Spec
from outboard_server.compiler.primitives.value import Value, checked_spec, emit_several


def attention(x: Operands[Value], scoring: Scoring) -> list[Value]:
    """Return the output and the log-sum-exp. No operand may be empty."""
    rows, dtype, given = x.q.shape[:3], x.q.dtype, x.given
    specs = checked_spec(dtype, (*rows, x.v.shape[3])), Spec(computed_in(dtype), (*rows, 1))
    operands = tuple(given.values())
    return emit_several("attention", operands, specs, given=tuple(given), scoring=scoring)


def attention_gradient(
    results: list[Value], g: Value, x: Operands[Value], scoring: Scoring, of_bias: bool
) -> list[Value]:
    """Return the gradients of the queries, keys, values and perhaps bias, from the output's."""
    specs, given = [x.q.spec, x.k.spec, x.v.spec], x.given
    if of_bias:
        specs.append(Spec(computed_in(x.q.dtype), given["bias"].shape))
    operands = (*results, g.astype(x.q.dtype), *given.values())
    return emit_several("attention_gradient", operands, specs, given=tuple(given), scoring=scoring)
