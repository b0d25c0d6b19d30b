"""Tells a gradient that is absent, because no path leads to its source, from one that is zero.

Both hold zeros. But an optimizer must leave a parameter alone in the first case, and apply its
momentum and weight decay in the second.
"""

from collections.abc import Iterable

from outboard_server.compiler import primitives as p
from outboard_server.compiler.primitives import Value

_MARK = "absent_gradient"

# Programs scale, add up and clip gradients before they apply them, with these primitives.
_LIKE_FIRST_OPERAND = {"copy", "stop_gradient", "cast", "broadcast", "negative", "divide"}
_FOLLOWED = {*_LIKE_FIRST_OPERAND, "multiply", "add", "subtract", "where"}


def absent_gradient(source: Value) -> Value:
    """Return zeros like `source` that `find_absent` recognises."""
    return p.emit(_MARK, (p.zeros_like(source),), source.spec)


def find_absent(gradients: Iterable[Value]) -> set[Value]:
    """Return the gradients that are absent, or are multiples, sums or clippings of absent ones."""
    asked = set(gradients)
    behind, pending = set(asked), list(asked)
    while pending:
        if (value := pending.pop()).primitive in _FOLLOWED:
            pending += set(value.operands) - behind
            behind.update(value.operands)
    absent: set[Value] = set()
    for value in sorted(behind, key=lambda value: value.serial):
        if _is_absent(value, absent):
            absent.add(value)
    return absent & asked


def _is_absent(value: Value, absent: set[Value]) -> bool:
    operands = [operand in absent for operand in value.operands]
    if not any(operands):
        return value.primitive == _MARK
    match value.primitive:
        case "multiply":
            return True
        case "add" | "subtract":
            return all(operands)
        case "where":  # Clipping chooses between the gradient and a limit.
            limit = value.operands[2]
            return operands[1] and (limit.known is not None or limit.shape != value.shape)
    return value.primitive in _LIKE_FIRST_OPERAND and operands[0]
