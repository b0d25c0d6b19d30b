"""Turns a light branch within a loop into a choice between both of its outcomes.

A GPU then need not stop to have its condition read. Gradients have been taken by now, so an outcome
that is not chosen reaches nothing, even if it is NaN.
"""

from outboard_server.compiler import primitives as p
from outboard_server.compiler.primitives import Body, Value
from outboard_server.compiler.rewrites.registry import rule

_MAX_STEPS, _MAX_ELEMENTS = 64, 1 << 18


@rule("result")
def _choice(result: Value) -> Value | None:
    (loop,) = result.operands
    is_branch = loop.primitive == "loop" and loop.params["conditional"] and loop.params["length"]
    if not is_branch or not _is_light(body := loop.params["body"]):
        return None
    index = result.params["index"]
    return p.where(loop.operands[0], body(*loop.operands)[index], loop.operands[index])


def _is_light(body: Body) -> bool:
    """Return whether a body is little work, and can neither fail nor go on for ever."""
    if len(body.steps) > _MAX_STEPS or any(x.primitive in ("guard", "result") for x in body.steps):
        return False
    return sum(x.size for x in (*body.inputs, *body.steps)) <= _MAX_ELEMENTS
