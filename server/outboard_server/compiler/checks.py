"""The checks that a run must pass although none of its results depends on them."""

from outboard_kernels.dtypes import BOOL, FLOATS
from outboard_protocol.errors import CheckError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.primitives import Value


class Checks:
    def __init__(self) -> None:
        self._passed: Value | None = None

    @property
    def roots(self) -> list[Value]:
        """What to compute so that all checks so far are made."""
        return [] if self._passed is None else [self._passed]

    def require(self, condition: Value, message: str) -> None:
        holds = condition.astype(BOOL).min()
        # A GPU goes on after a failure, and only the first may report.
        if self._passed is not None:
            holds = p.where(self._passed, holds, True)
        checked = p.guard(holds, holds, message, CheckError, verbatim=True)
        self._passed = checked if self._passed is None else self._passed & checked

    def refuse_nan(self, value: Value, what: str) -> None:
        if value.dtype in FLOATS:
            self.require(p.equal(value, value), f"the first NaN is in {what}")
