"""Assertions that a run must pass, although none of its results depends on them."""

from outboard_kernels.dtypes import BOOL
from outboard_protocol.errors import CheckError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.primitives import Value


class Checks:
    """Chains a run's assertions into one value, which its last segment fetches."""

    def __init__(self) -> None:
        self._passed: Value | None = None

    @property
    def passed(self) -> Value:
        """A truth that depends on all of the checks so far. A loop carries it from trip to trip."""
        return p.constant(True, BOOL) if self._passed is None else self._passed

    @passed.setter
    def passed(self, value: Value) -> None:
        self._passed = value if value.known is None else None

    @property
    def roots(self) -> list[Value]:
        """The values that the run must compute for all of the checks so far to be made."""
        return [] if self._passed is None else [self._passed]

    def require(self, condition: Value, message: str) -> None:
        holds = condition.astype(BOOL).min()
        # A GPU carries on after a failed check, so later ones must pass, or one might be reported.
        if self._passed is not None:
            holds = p.where(self._passed, holds, True)
        checked = p.guard(holds, holds, message, CheckError, verbatim=True)
        self._passed = checked if self._passed is None else self._passed & checked
