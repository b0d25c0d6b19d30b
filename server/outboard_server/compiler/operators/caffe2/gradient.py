"""The backward pass of a net."""

from outboard_kernels.dtypes import FLOATS
from outboard_protocol.errors import GraphError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.gradients.backward import gradients
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value


@operator("caffe2", "Differentiate", differentiates=True)
def differentiate(*inputs: Value | None, targets: int = 1) -> list[Value]:
    """What AddGradientOperators adds. The inputs are the targets, a seed for each, then sources.

    Returns each source's gradient, and then ones in the shape of each target, which is what a seed
    that is left out stands for. Sources are chosen by name, so one of integers just gets zeros.
    """
    ends = [value for value in inputs[:targets] if value is not None]
    sources = [value for value in inputs[2 * targets :] if value is not None]
    if not 0 < targets == len(ends) or len(inputs) != 2 * targets + len(sources):
        raise GraphError(f"needs {targets} target(s), as many seeds or gaps, and then sources")
    seeds = [_fitted(seed, end) for seed, end in zip(inputs[targets:], ends, strict=False)]
    floats = [source for source in sources if source.dtype in FLOATS]
    found = dict(zip(floats, gradients(ends, seeds, floats), strict=True))
    return [
        *(found[source] if source in found else p.zeros_like(source) for source in sources),
        *(p.full(end.shape, 1, end.dtype) for end in ends),
    ]


def _fitted(seed: Value | None, target: Value) -> Value | None:
    """Reshape a seed of one element to its target, since Caffe2 treats [] and [1] alike."""
    if seed is not None and seed.size == target.size == 1:
        return p.reshape(seed, target.shape)
    return seed
