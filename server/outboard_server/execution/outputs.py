"""What a run gives, and the charges that last for as long as anything keeps it."""

import numpy as np

from outboard_server.execution.quotas.budget import Charge
from outboard_server.execution.residency import ManagedTensor

Tensor = np.ndarray | ManagedTensor


class Outputs:
    """A run's outputs, with the charges for them: one for all arrays, or one for each held tensor.

    The call, a receipt and a session may each own the same outputs, which are charged once.
    """

    __slots__ = ("_stored", "charges", "tensors")

    def __init__(self, tensors: list[Tensor], charges: list[Charge]) -> None:
        self.tensors = tensors
        self.charges = charges
        self._stored: list[ManagedTensor] | None = None

    @property
    def nbytes(self) -> int:
        return sum([tensor.nbytes for tensor in self.tensors])

    def as_managed(self) -> list[ManagedTensor]:
        """The same objects each time, so that a later snapshot need not write them again."""
        if self._stored is None:
            self._stored = [
                x if isinstance(x, ManagedTensor) else ManagedTensor(x) for x in self.tensors
            ]
        return self._stored

    def share(self) -> "Outputs":
        return Outputs(self.tensors, [charge.share() for charge in self.charges])

    def release(self) -> None:
        while self.charges:
            self.charges.pop().release()
        self.tensors, self._stored = [], None
