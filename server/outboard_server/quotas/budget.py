"""Byte budgets, and charges on them that end with the object that holds them."""

import threading
from collections.abc import Callable
from typing import Self

from outboard.errors import Error, OutOfMemoryError


class Budget:
    def __init__(self, name: str, limit: int, error: type[Error] = OutOfMemoryError) -> None:
        self.name = name  # such as "ada's memory quota"
        self.limit = limit
        self.used = 0
        self.reclaim: Callable[[], None] = lambda: None  # frees what is only a cache
        self._error = error
        self._lock = threading.RLock()  # a charge may be collected while this thread holds it

    def charge(self, nbytes: int, what: str = "") -> "Charge":
        """Take bytes for `what`, or raise. With no `what`, take them even past the limit."""
        self._add(nbytes, what)
        return Charge(self, nbytes)

    def require(self, nbytes: int, what: str) -> None:
        self.charge(nbytes, what).resize(0)

    def refusal(self, nbytes: int, what: str) -> Error:
        return self._error(
            f"{what} needs {nbytes:,} bytes, and {self.name} has "
            f"{max(0, self.limit - self.used):,} of its {self.limit:,} left"
        )

    def _add(self, nbytes: int, what: str) -> None:
        must_fit = bool(what) and nbytes > 0
        if must_fit and self.used + nbytes > self.limit >= nbytes:
            self.reclaim()
        with self._lock:
            if must_fit and self.used + nbytes > self.limit:
                raise self.refusal(nbytes, what)
            self.used += nbytes


class Charge:
    __slots__ = ("__weakref__", "budget", "nbytes")

    def __init__(self, budget: Budget, nbytes: int) -> None:
        """For bytes that the budget has given."""
        self.budget = budget
        self.nbytes = nbytes

    def resize(self, nbytes: int, what: str = "") -> None:
        if nbytes != self.nbytes:
            self.budget._add(nbytes - self.nbytes, what)
            self.nbytes = nbytes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.nbytes:
            self.resize(0)

    __del__ = __exit__
