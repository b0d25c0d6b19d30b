"""Drops custom gradients, with all that only they need. Gradients have been taken by now."""

from outboard_server.compiler.primitives import Value
from outboard_server.compiler.rewrites.registry import rule


@rule("result")
def _output(result: Value) -> Value | None:
    (maker,) = result.operands
    return maker.operands[result.params["index"]] if maker.primitive == "custom_gradient" else None
