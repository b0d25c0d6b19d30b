"""Tensors that clients hold on the device between steps, as eager mode does."""

from collections.abc import Iterable, Sequence

from outboard.errors import TensorNotFoundError
from outboard_kernels.backend import Buffer


class Session:
    def __init__(self) -> None:
        self.attachments = 0  # how often a client has taken it up
        self._buffers: dict[int, Buffer] = {}

    def get(self, number: int) -> Buffer:
        if number not in self._buffers:
            raise _lost()
        return self._buffers[number]

    def hold(self, first_number: int, buffers: Sequence[Buffer]) -> None:
        self._buffers.update(enumerate(buffers, first_number))

    def release(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._buffers.pop(number, None)

    def clear(self) -> None:
        self._buffers.clear()


class Sessions:
    def __init__(self) -> None:
        self._by_name: dict[str, Session] = {}

    def attach(self, name: str) -> Session:
        session = self._by_name.setdefault(name, Session())
        session.attachments += 1
        return session

    def end(self, name: str, attachments: int) -> None:
        """Free a session, unless it has been attached again since it counted `attachments`."""
        if name in self._by_name and self._by_name[name].attachments == attachments:
            self._by_name.pop(name).clear()

    def find(self, name: str) -> Session:
        if name not in self._by_name:
            raise _lost()
        return self._by_name[name]

    def clear(self) -> None:
        while self._by_name:
            self._by_name.popitem()[1].clear()


def _lost() -> TensorNotFoundError:
    return TensorNotFoundError(
        "this eager tensor is gone: its client was out of touch, or its workspace was deleted"
    )
