"""Finds out whether a call took effect, when its caller has stopped waiting for the answer."""

import time
from types import TracebackType
from typing import TYPE_CHECKING, Self

from outboard._src.transport import outcomes
from outboard._src.transport.retries import ConnectionLost, Patience
from outboard_protocol.errors import CancelledError, DeadlineError, Error, UnavailableError
from outboard_protocol.v1.clients_pb2 import Settlement, SettleRequest
from outboard_protocol.v1.clients_pb2_grpc import ClientsStub

if TYPE_CHECKING:
    from outboard._src.transport.connection import Connection

_ANSWER_SECONDS = 3.0  # a server that can be reached answers within one
_RECONNECT_SECONDS = 0.5
_PENDING_SECONDS = 30.0  # for a commit that is under way, such as the writing of a checkpoint
_EVERY_NUMBER = 2**64 - 1


class PendingChange:
    """The scope of a call that may change something, or of a `map`, with a lane to itself.

    An exception that leaves the block says whether the call took effect: see `ob.took_effect`.
    """

    def __init__(self, connection: "Connection", runs: int = 1) -> None:
        """A step with repeats has several `runs`, of which each commits by itself."""
        self._connection = connection
        self._runs = runs
        self._lanes = connection.lanes
        self.lane = self._lanes.take()
        self._first_number = self.lane.last_number + 1  # of the calls that await their answers
        self.settlement: Settlement | None = None
        self._began_at = time.time()  # unlike the monotonic clock, it runs while a laptop sleeps

    def __enter__(self) -> Self:
        self._connection.begin(self)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        try:
            if error is not None and _leaves_doubt(error):
                self.report(error)
        finally:
            self._connection.changes.discard(self)
            self._lanes.give_back(self.lane)

    def note_answered(self, number: int, made_at: float) -> None:
        """A step of a `map` has given its result. Only later ones can be in doubt."""
        self._first_number, self._began_at = number + 1, made_at

    def took_effect(self) -> bool | None:
        """Stop the call, and ask the server. None if it cannot be asked, or cannot tell."""
        settlement = self.settle()
        if settlement.number >= self._first_number:
            return True
        return False if settlement.state == Settlement.STATE_FINAL else None

    def report(self, error: BaseException) -> None:
        if isinstance(error, UnavailableError) and not self._connection.is_closing:
            self.settlement = self.settlement or Settlement()  # there is nobody to ask
        try:
            effect = self.took_effect()
        except BaseException as second_interruption:
            outcomes.report(second_interruption, None, outcomes.UNKNOWN)
            raise
        if effect is None:
            outcomes.report(error, None, outcomes.UNKNOWN)
        elif effect and self._runs > 1:
            settlement = self.settle()
            bound = "" if settlement.state == Settlement.STATE_FINAL else "at least "
            text = f"{bound}{settlement.commits:,} of the call's {self._runs:,} runs took effect"
            outcomes.report(error, True, text)
        elif effect:
            outcomes.report(error, True, outcomes.TOOK_EFFECT)

    def settle(self) -> Settlement:
        """The server is asked once. Another thread calls this too, when it closes the client."""
        if self.settlement is None:
            try:
                settlement = self._ask_until_final()
            except Error:
                settlement = self.settlement or Settlement()
            except BaseException:
                self.settlement = Settlement()
                raise
            self.settlement = settlement
        return self.settlement

    def _ask_until_final(self) -> Settlement:
        connection = self._connection
        if connection.lanes is not self._lanes:  # a forked child leaves its parent's calls alone
            return Settlement()
        # While one thread closes the client, another may be about to send the lane's next call.
        number = _EVERY_NUMBER if connection.is_closing else self.lane.last_number
        patience, give_up_at = Patience(_RECONNECT_SECONDS), time.monotonic() + _PENDING_SECONDS
        while True:
            age = time.time() - self._began_at
            request = SettleRequest(lane=self.lane.name, number=number, age=age)
            try:
                with connection.stub(ClientsStub) as stub:
                    settlement = stub.Settle(request, _ANSWER_SECONDS, connection.metadata())
            except ConnectionLost as error:
                patience.wait(error)
                continue
            if settlement.state != Settlement.STATE_PENDING or time.monotonic() > give_up_at:
                return settlement


def _leaves_doubt(error: BaseException) -> bool:
    """Our other errors are the server's word that the call failed. GeneratorExit ends a `map`."""
    if isinstance(error, Error):
        return isinstance(error, CancelledError | DeadlineError | UnavailableError)
    return not isinstance(error, GeneratorExit)
