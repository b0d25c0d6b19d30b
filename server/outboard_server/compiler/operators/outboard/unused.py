"""An operator for programs in which bad data is an error even where its result is dropped."""

from outboard_kernels.dtypes import BOOL
from outboard_server.compiler import primitives as p
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value
from outboard_server.compiler.scope import Scope
from outboard_server.compiler.simplify import needed_for


@operator("outboard", "CheckUnused")
def check_unused(*values: Value, used: int, scope: Scope) -> list[Value]:
    """Fails the run if computing the inputs would, as with an index out of range.

    The first `used` inputs are computed anyway. Of the others, only what the checks need is.
    """
    computed = needed_for(values[:used], scope.yield_point)
    dropped = needed_for(values[used:], scope.yield_point) - computed
    guards = [x for x in dropped if x.is_pending and x.primitive == "guard" and x.size]
    for guard in sorted(guards, key=lambda value: value.serial):
        # A guard fails the run by being computed, whatever it gives. This is always true, but it
        # depends on the guard, so the simplifier must not know that `x == x`.
        truth = guard.astype(BOOL).max()
        scope.checks.passed &= p.equal(truth, truth)
    return []
