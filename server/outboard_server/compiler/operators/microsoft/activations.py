"""Activations, fused with the additions around them."""

from outboard_protocol.errors import ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import activations, arranging, norms
from outboard_server.compiler.operators.arguments import require_same_shape
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value


def biased(x: Value, bias: Value | None) -> Value:
    """Add a vector along the last axis."""
    return x if bias is None else x + norms.per_channel(bias, x, -1)


@operator("microsoft", "Gelu")
def gelu(x: Value) -> Value:
    """`x` times the standard normal distribution function at `x`."""
    return activations.gelu(x, approximate=False)


@operator("microsoft", "BiasGelu")
def bias_gelu(x: Value, bias: Value) -> Value:
    """Gelu of `x + bias`."""
    return gelu(biased(x, bias))


@operator("microsoft", "FastGelu")
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    """The approximation by `tanh` to Gelu of `x + bias`."""
    return activations.gelu(biased(x, bias), approximate=True)


@operator("microsoft", "QuickGelu")
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    """`x * sigmoid(alpha * x)`."""
    return activations.swish(x, alpha)


@operator("microsoft", "BiasSplitGelu")
def bias_split_gelu(x: Value, bias: Value) -> Value:
    """The first half of the last axis of `x + bias`, times Gelu of the second."""
    left, right = arranging.split_evenly(biased(x, bias), 2, -1)
    return left * gelu(right)


@operator("microsoft", "BiasAdd")
def bias_add(x: Value, bias: Value, skip: Value) -> Value:
    """`x + bias + skip`."""
    require_same_shape(x, skip)
    return biased(x, bias) + skip


@operator("microsoft", "BiasSoftmax")
def bias_softmax(x: Value, bias: Value, *, is_inner_broadcast: bool, axis: int = 1) -> Value:
    """The softmax of `x + bias` over all the axes from `axis` on.

    With `is_inner_broadcast`, neighbouring rows share a row of the bias. Otherwise it repeats.
    """
    rows = arranging.as_matrix(x, axis)
    count, width = rows.shape
    distinct = bias.size // max(1, width)
    if bias.size != distinct * width or count % max(1, distinct) or (x.size and not distinct):
        raise ShapeError(f"cannot spread the bias {bias} over the rows of {x} from axis {axis} on")
    sharing = count // max(1, distinct)
    if is_inner_broadcast:
        total = rows.reshape(distinct, sharing, width) + bias.reshape(distinct, 1, width)
    else:
        total = rows.reshape(sharing, distinct, width) + bias.reshape(1, distinct, width)
    return p.reshape(activations.softmax(total, -1), x.shape)
