"""Tensors that clients hold on the device between steps, as eager mode does."""

from collections.abc import Iterable, Sequence

from outboard.errors import TensorNotFoundError
from outboard_server.execution.residency import Stored


class Session:
    def __init__(self) -> None:
        self.attachments = 0  # how often a client has taken it up
        self._tensors: dict[int, Stored] = {}

    def get(self, number: int) -> Stored:
        if number not in self._tensors:
            raise _lost()
        return self._tensors[number]

    def hold(self, first_number: int, tensors: Sequence[Stored]) -> None:
        self._tensors.update(enumerate(tensors, first_number))

    def release(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._tensors.pop(number, None)

    def clear(self) -> None:
        self._tensors.clear()


class Sessions:
    def __init__(self) -> None:
        self._by_name: dict[tuple[str, str], Session] = {}

    def attach(self, user: str, name: str) -> Session:
        session = self._by_name.setdefault((user, name), Session())
        session.attachments += 1
        return session

    def end(self, user: str, name: str, attachments: int) -> None:
        """Free a session, unless it has been attached again since it counted `attachments`."""
        session = self._by_name.get((user, name))
        if session and session.attachments == attachments:
            self._by_name.pop((user, name)).clear()

    def find(self, user: str, name: str) -> Session:
        if (user, name) not in self._by_name:
            raise _lost()
        return self._by_name[user, name]

    def clear(self) -> None:
        while self._by_name:
            self._by_name.popitem()[1].clear()


def _lost() -> TensorNotFoundError:
    return TensorNotFoundError(
        "this eager tensor is gone: its client was out of touch, the server restarted, or its "
        "workspace was deleted"
    )
