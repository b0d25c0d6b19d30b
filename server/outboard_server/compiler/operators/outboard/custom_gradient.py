"""Gradients that a user has written."""

from collections.abc import Sequence

from outboard_kernels.dtypes import FLOATS
from outboard_protocol.errors import DtypeError, GraphError, ShapeError, quoted
from outboard_server.compiler import primitives as p
from outboard_server.compiler.checks import Checks
from outboard_server.compiler.gradients.custom import with_custom_gradient
from outboard_server.compiler.graph.module import Graph
from outboard_server.compiler.operators.registry import Ints, Texts, operator
from outboard_server.compiler.primitives import Operand, Value
from outboard_server.compiler.scope import Scope


@operator("outboard", "CustomGradient")
def custom_gradient(
    *inputs: Operand, backward: Graph, names: Texts, given: Ints, output_count: int, scope: Scope
) -> list[Value]:
    """The first inputs, whose gradient with respect to the next ones, the arguments, is `backward`.

    That graph takes a gradient for each output, and then any further inputs. It gives the gradients
    of the arguments at the positions in `given`, and the others get none. Errors call the arguments
    by their `names`.
    """
    values, stop = list(map(p.as_value, inputs)), output_count + len(names)
    outputs, arguments, further = values[:output_count], values[output_count:stop], values[stop:]
    if stop > len(values) or len(backward.inputs) != output_count + len(further):
        raise GraphError("needs an input for each output, each name and each further graph input")
    if len(backward.outputs) != len(set(given).intersection(range(len(names)))):
        raise GraphError("`given` must have another argument's position for each graph output")
    floats = [k for k, y in enumerate(outputs) if y.dtype in FLOATS]
    if not (scope.differentiates and floats):
        return outputs

    outputs = list(map(p.strong, outputs))
    seeds = [p.stand_in(y.spec) if y.dtype in FLOATS else p.zeros_like(y) for y in outputs]
    gradients = {
        arguments[k]: _fitted(gradient, arguments[k], quoted(names[k]))
        for k, gradient in zip(given, _staged(scope, backward, [*seeds, *further]), strict=False)
        if arguments[k].dtype in FLOATS
    }
    results = with_custom_gradient(
        [outputs[k] for k in floats], arguments, [seeds[k] for k in floats], gradients
    )
    replaced = dict(zip(floats, results, strict=True))
    return [replaced.get(k, y) for k, y in enumerate(outputs)]


def _staged(scope: Scope, backward: Graph, inputs: Sequence[Value]) -> list[Value]:
    """Lower the graph on the very values, between which it may itself ask for a gradient."""
    names = (name for name, _ in backward.inputs)
    with scope.staging(dict(zip(names, inputs, strict=True))) as inner:
        inner.checks, inner.is_backward = Checks(), True
        gradients = inner.call(Graph((), backward.nodes, backward.outputs), [])
    for request in inner.gradient_requests:
        scope.note_gradient(*request)
    for variable, value in inner.assigned_since(scope).items():
        if isinstance(variable, str):
            raise GraphError(f"the backward function cannot assign {quoted(variable)}")
        scope.assign(variable, value)  # Its random numbers are drawn once for each call.
    # The graph's checks are made if a gradient is computed, and only then.
    for passed in inner.checks.roots:
        gradients = [p.where(passed, gradient, 0) for gradient in gradients]
    return gradients


def _fitted(gradient: Value, argument: Value, name: str) -> Value:
    # A Python number has no dtype of its own to hold the other to.
    if gradient.weak or argument.weak:
        gradient = gradient.astype(argument.dtype)
    cause = f"the gradient of {name} is {gradient.spec}, but {name} is {argument.spec}"
    if gradient.shape != argument.shape:
        raise ShapeError(cause)
    if gradient.dtype != argument.dtype:
        raise DtypeError(cause)
    return gradient
