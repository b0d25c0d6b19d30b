"""A run's outputs, and the charges that last for as long as anything keeps them."""

from collections.abc import Sequence

from outboard_kernels.program import Spec
from outboard_server.execution.quotas.budget import Charge
from outboard_server.execution.residency import ManagedTensor, Tensor


class Outputs:
    """The outputs that a run sends, with the charges for them, and the specs of those it holds.

    The call and a receipt may both own the same outputs, which are charged once.
    """

    __slots__ = ("_managed", "charges", "held", "tensors")

    def __init__(
        self, tensors: list[Tensor], charges: list[Charge], held: Sequence[Spec] = ()
    ) -> None:
        self.tensors = tensors
        self.charges = charges
        self.held = held
        self._managed: list[ManagedTensor] | None = None

    @property
    def nbytes(self) -> int:
        return sum([tensor.nbytes for tensor in self.tensors])

    def as_managed(self) -> list[ManagedTensor]:
        """Return the same objects each time, so that a later snapshot need not write them again."""
        if self._managed is None:
            self._managed = [
                x if isinstance(x, ManagedTensor) else ManagedTensor(x) for x in self.tensors
            ]
        return self._managed

    def share(self) -> "Outputs":
        return Outputs(self.tensors, [charge.share() for charge in self.charges], self.held)

    def release(self) -> None:
        while self.charges:
            self.charges.pop().release()
        self.tensors, self._managed = [], None
