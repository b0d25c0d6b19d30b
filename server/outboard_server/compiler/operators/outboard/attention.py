"""Attention with dropout, which ONNX's Attention lacks."""

from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths.attention import attention
from outboard_server.compiler.operators.arguments import checked_draw, scalar
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Operand, Value


@operator("outboard", "AttentionWithDropout")
def attention_with_dropout(
    draw: Value,
    rate: Operand,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
) -> Value:
    """ONNX's Attention, with the weights that Dropout would make of the softmax's."""
    plain = attention(q, k, v, mask, scale=scale, after=0 if is_causal else None)
    return plain.output_with_dropout(checked_draw(draw), scalar(p.as_value(rate), "the rate"))
