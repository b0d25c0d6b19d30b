"""Drafts: arrays that a run writes to before its commit, in a way that can be undone."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from outboard_kernels.backend import Buffer
from outboard_kernels.cpu import pieces


@dataclass(frozen=True, eq=False, slots=True)
class Draft(Buffer):
    """A buffer that is lent to a run, which notes in `undo_log` how to undo a write before it."""

    undo_log: list[Callable[[np.ndarray], None]] = field(default_factory=list)

    @classmethod
    def of(cls, buffer: Buffer) -> "Draft | None":
        """Return a draft of the buffer, or None if anything else could see its memory change.

        Blobs, results and held tensors share arrays freely, as views too. So references decide: the
        array and its base must each have just one, beside the argument of `getrefcount`.
        """
        if sys.getrefcount(buffer.memory) > 2:
            return None
        array = buffer.memory
        if array.base is not None and sys.getrefcount(array.base) > 2:
            return None
        owner = array if array.base is None else array.base
        is_own = isinstance(owner, np.ndarray) and owner.flags.owndata  # A mapped file is not.
        is_writable = array.flags.writeable and array.flags.c_contiguous
        return cls(buffer.spec, array) if is_own and is_writable else None

    def undo(self) -> None:
        self._revert(self.memory)

    def original(self) -> Buffer:
        """Return a copy as it was before the run, which may go on writing meanwhile.

        The log is read after the copy is made, so it covers every write that the copy has seen.
        """
        self._revert(array := pieces.copied(self.memory))
        return Buffer(self.spec, array)

    def _revert(self, array: np.ndarray) -> None:
        for put_back in self.undo_log[::-1]:
            put_back(array)
