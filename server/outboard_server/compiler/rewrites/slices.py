"""Rules that spare a slice the work on what it leaves out."""

from outboard_server.compiler import primitives as p
from outboard_server.compiler.primitives import Value
from outboard_server.compiler.rewrites.registry import produced_by, rule


@rule("slice")
def slice_one_part(value: Value) -> Value | None:
    """A slice within one part of a concatenation, such as a cache's end, comes from that part."""
    if (joined := produced_by(value.operands[0], "concatenate")) is None:
        return None
    axis, starts, steps = joined.params["axis"], value.params["starts"], value.params["steps"]
    first = starts[axis]
    last = first + steps[axis] * (value.shape[axis] - 1)
    for part in joined.operands:
        if min(first, last) >= 0 and max(first, last) < part.shape[axis]:
            return p.extract(part, (*starts[:axis], first, *starts[axis + 1 :]), steps, value.shape)
        first, last = first - part.shape[axis], last - part.shape[axis]
    return None
