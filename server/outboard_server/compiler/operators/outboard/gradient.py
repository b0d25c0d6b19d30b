"""Gradient requests."""

from collections.abc import Sequence

from outboard_kernels.dtypes import BOOL
from outboard_protocol.errors import GraphError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.batching.gradients import jacobians
from outboard_server.compiler.gradients.absence import find_absent
from outboard_server.compiler.gradients.backward import gradients
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Operand, Value


@operator("outboard", "Gradient", differentiates=True)
def gradient(
    *inputs: Operand | None,
    targets: int = 1,
    scalar_targets: bool = False,
    tells_presence: bool = False,
    jacobian: bool = False,
) -> list[Value]:
    """Each source's gradient. The inputs are the targets, a seed for each, then the sources.

    A seed that is left out is ones; with `scalar_targets`, its target must have one element.
    Names stand for the values that they hold at this point of the graph. With `tells_presence`, a
    last output says of each source whether the targets depend on it. With `jacobian`, there are no
    seeds, and each target in turn gives its Jacobian with respect to each source.
    """
    if not 0 < 2 * targets <= len(inputs):
        raise GraphError(f"needs {targets} target(s) and as many seeds, which may be left out")
    seeds = [None if seed is None else p.as_value(seed) for seed in inputs[targets : 2 * targets]]
    ends, sources = _named(inputs[:targets]), _named(inputs[2 * targets :])
    if jacobian:
        if tells_presence or any(seed is not None for seed in seeds):
            raise GraphError("a Jacobian takes no seeds, and tells no presence")
        return jacobians(ends, sources)
    for target, seed in zip(ends, seeds, strict=True):
        if scalar_targets and seed is None and target.size != 1:
            raise ShapeError(f"{target} is not a scalar: reduce it, or give a seed of its shape")
    results = gradients(ends, seeds, sources)
    results = [
        result.astype(p.strong(source).dtype)
        for result, source in zip(results, sources, strict=True)
    ]
    return [*results, p.constant(_presence(results), BOOL)] if tells_presence else results


def _named(inputs: tuple[Operand | None, ...]) -> list[Value]:
    present = [p.as_value(value) for value in inputs if value is not None]
    if len(present) < len(inputs):
        raise GraphError("a target or a source has no name")
    return present


@operator("outboard", "GradientsPresent", tells_presence=True)
def gradients_present(*results: Value) -> list[Value]:
    """For each result of Gradient, whether its targets depend on its source, as a constant."""
    return [p.constant(is_present, BOOL) for is_present in _presence(results)]


def _presence(results: Sequence[Value]) -> list[bool]:
    absent = find_absent(results)
    return [result not in absent for result in results]


@operator("outboard", "StopGradient")
def stop_gradient(x: Operand) -> Value:
    """The same tensor, through which no gradient flows."""
    return p.stop_gradient(p.as_value(x))


@operator("outboard", "Watch", aliases=True)
def watch(x: Operand) -> Value:
    """A second name for the very same value, to ask for its gradient once `x` is overwritten."""
    return p.as_value(x)
