"""Counts the working memory of parsing and lowering, which is Python objects and not tensors."""

import contextlib
from collections.abc import Callable, Iterator

# A meter reserves a little more than it needs, so that most calls of `take` only add.
_SPARE_BYTES, _SPARE_SHARE = 4096, 16


class Meter:
    """Counts the bytes that a piece of work holds, and reserves them before the work takes them.

    `reserve` raises to refuse. The work calls `yield_point` often, which raises to stop it.
    """

    __slots__ = ("_reserve", "_reserved", "total", "yield_point")

    def __init__(
        self,
        reserve: Callable[[int], None] = lambda nbytes: None,
        yield_point: Callable[[], None] = lambda: None,
    ) -> None:
        self.yield_point = yield_point
        self.total = 0  # Whoever frees memory subtracts it here, which is safe in a finalizer.
        self._reserve = reserve
        self._reserved = 0

    def take(self, nbytes: int) -> None:
        if (total := self.total + nbytes) > self._reserved:
            self._reserve_for(total, min(total // _SPARE_SHARE, 1 << 20))
        self.total += nbytes

    @contextlib.contextmanager
    def taking(self, nbytes: int) -> Iterator[None]:
        """Count `nbytes` during a block, then shrink the reservation to what is still held."""
        self.take(nbytes)
        yield
        self.total -= nbytes
        self._reserve_for(self.total, 0)

    def _reserve_for(self, total: int, spare: int) -> None:
        self._reserve(total + spare + _SPARE_BYTES)
        self._reserved = total + spare + _SPARE_BYTES
