"""Finds the updates in a function's body that would be lost, whether it is traced or runs eagerly.

In a function `x += y` means `x = x + y`. That is a mistake if it was meant to change something
outside the body: a blob that is then not assigned, or a tensor whose new value is never used.
"""

from collections.abc import Hashable
from contextvars import ContextVar

from outboard._src.tracing.source import user_line
from outboard_protocol.errors import TracingError, quoted


class Updates:
    """The updates in one run of a body that have had no effect yet, with the user's lines."""

    def __init__(self) -> None:
        self._of_blobs: dict[str, str] = {}
        self._of_tensors: dict[Hashable, str] = {}  # by the update's result
        self.scalar_arguments: set[Hashable] = set()  # On these, `+=` only rebinds a name.

    def note_blob(self, blob: str) -> None:
        self._of_blobs[blob] = user_line()

    def note_assignment(self, blob: str) -> None:
        self._of_blobs.pop(blob, None)

    def note_tensor(self, result: Hashable) -> None:
        self._of_tensors[result] = user_line()

    def note_use(self, value: Hashable) -> None:
        self._of_tensors.pop(value, None)

    def refuse_lost(self) -> None:
        for line in self._of_tensors.values():
            raise TracingError(
                f"at {line}: in a function, `x += y` and its like make a new tensor, and nothing "
                "uses this one; return it, or write `x = x + y` if that is what you mean"
            )
        for blob, line in self._of_blobs.items():
            raise TracingError(
                f"at {line}: this changes only a copy of the blob {quoted(blob)}; write "
                "`ws[name] += y` or `ws[name][key] = y` to change the blob, or `x = x + y` to "
                "leave it"
            )


# The updates of the function whose body is running eagerly, if there is one.
eager_updates: ContextVar[Updates | None] = ContextVar("updates", default=None)
