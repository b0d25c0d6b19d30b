"""Numbers the calls that may change something, and finds out whether one that failed took effect.

The server applies a numbered call once, however often it is sent. If the caller stops waiting for
the answer, as on Ctrl-C, the client settles the call: the server stops it and says what it did.
The exception that reaches the user carries that outcome.
"""

import functools
import itertools
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import TracebackType
from typing import ParamSpec, Self, TypeVar

from outboard._src.transport import forking
from outboard._src.transport.channel import CLOSED, Channel
from outboard_protocol.errors import (
    CancelledError,
    DeadlineError,
    Error,
    ResultLostError,
    UnavailableError,
)
from outboard_protocol.v1.clients_pb2 import Settlement, SettleRequest
from outboard_protocol.v1.clients_pb2_grpc import ClientsStub
from outboard_protocol.v1.service_pb2 import CallId

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_ATTRIBUTE = "_outboard_took_effect"
_TOOK_EFFECT = "the call took effect all the same"
_UNKNOWN = "it is unknown whether the call took effect"
_ANSWER_SECONDS = 3.0  # A server that can be reached answers Settle within one second.
_RECONNECT_SECONDS = 0.5
_PENDING_SECONDS = 30.0  # the wait for a commit that is under way, such as a checkpoint's
_EVERY_NUMBER = 2**64 - 1


def took_effect(error: BaseException) -> bool | None:
    """Whether the call that `error` ended has changed anything; None if that is unknown.

    It takes any exception that has come out of a call, KeyboardInterrupt included.
    """
    return getattr(error, _ATTRIBUTE, isinstance(error, ResultLostError))


def _annotate(error: BaseException, effect: bool | None, text: str) -> None:
    """Add the outcome to an exception, unless it has one.

    The exception keeps its class: a signal handler may raise anything, and Python ends a program
    as a shell expects of Ctrl-C only for KeyboardInterrupt itself.
    """
    if took_effect(error) is not False:
        return
    setattr(error, _ATTRIBUTE, effect)
    if isinstance(error, Error):
        error.args = (f"{error}; {text}",)
    elif isinstance(error, KeyboardInterrupt) and not error.args:
        error.args = (text,)
    else:
        error.add_note(f"Outboard: {text}")


class _Effects(threading.local):
    count = 0


_effects = _Effects()


def note_effect() -> None:
    """Record the server's answer that a call of this thread took effect."""
    _effects.count += 1


def reporting(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Decorate a function so that an exception says so if one of its calls has taken effect."""

    @functools.wraps(function)
    def reported(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        count = _effects.count
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            if _effects.count != count:
                _annotate(error, True, _TOOK_EFFECT)
            raise

    return reported


@dataclass
class CallSequence:
    """Numbers the calls of one caller at a time. It is the `lane` of service.proto's CallId."""

    name: str
    last_number: int = 0

    def next_call(self) -> CallId:
        self.last_number += 1
        return CallId(lane=self.name, number=self.last_number, acknowledged=self.last_number)


class Changes:
    """The changing calls that are made under one client id."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.client_id = secrets.token_hex(12)
        self.pending: set[PendingChange] = set()
        self.idle_sequences: list[CallSequence] = []
        self.is_disowned = False  # A forked child leaves its parent's calls alone.
        self._serials = itertools.count()

    def new_sequence(self) -> CallSequence:
        """Return a call sequence whose name starts with the id, by which the server finds it."""
        return CallSequence(f"{self.client_id}-{next(self._serials)}")


class PendingChange:
    """The scope of a changing call, or of a whole `map`. It has a call sequence to itself.

    An exception that leaves the block says whether the call took effect.
    """

    def __init__(self, changes: Changes, runs: int = 1) -> None:
        """A step with repeats has several `runs`, of which each commits by itself."""
        self._changes = changes
        self._channel = changes.channel
        self._runs = runs
        try:
            self.sequence = changes.idle_sequences.pop()
        except IndexError:
            self.sequence = changes.new_sequence()
        self.settlement: Settlement | None = None
        self._first_unanswered = self.sequence.last_number + 1
        self._began_at = time.time()  # Unlike the monotonic clock, it runs while a laptop sleeps.

    def __enter__(self) -> Self:
        # In this order, a thread that closes the client either finds the change or has it refused.
        self._changes.pending.add(self)
        if forking.is_broken or self._channel.is_closing:
            self._changes.pending.discard(self)
            raise UnavailableError(forking.BROKEN if forking.is_broken else CLOSED)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        try:
            if error is not None and _leaves_doubt(error):
                self.report(error)
        finally:
            self._changes.pending.discard(self)
            self._changes.idle_sequences.append(self.sequence)

    def note_answered(self, number: int, made_at: float) -> None:
        """Record that a step of a `map` has its result, so that only later ones are in doubt."""
        self._first_unanswered, self._began_at = number + 1, made_at

    def took_effect(self) -> bool | None:
        """Settle the call. Return None if the server cannot be asked, or cannot tell."""
        settlement = self.settle()
        if settlement.number >= self._first_unanswered:
            return True
        return False if settlement.state == Settlement.STATE_FINAL else None

    def report(self, error: BaseException) -> None:
        """Settle the call, and add its outcome to the exception that has ended it."""
        if isinstance(error, UnavailableError) and not self._channel.is_closing:
            self.settlement = self.settlement or Settlement()  # There is no server to ask.
        try:
            effect = self.took_effect()
        except BaseException as second_interruption:
            _annotate(second_interruption, None, _UNKNOWN)
            raise
        if effect is None:
            _annotate(error, None, _UNKNOWN)
        elif effect and self._runs > 1:
            settlement = self.settle()
            bound = "" if settlement.state == Settlement.STATE_FINAL else "at least "
            text = f"{bound}{settlement.commits:,} of the call's {self._runs:,} runs took effect"
            _annotate(error, True, text)
        elif effect:
            _annotate(error, True, _TOOK_EFFECT)

    def settle(self) -> Settlement:
        """Have the server stop the call and say what it did. The first answer is kept.

        A thread that closes the client calls this too.
        """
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
        if self._changes.is_disowned:
            return Settlement()
        # While one thread closes the client, another may be about to send the sequence's next call.
        number = _EVERY_NUMBER if self._channel.is_closing else self.sequence.last_number

        def attempt() -> Settlement:
            age = time.time() - self._began_at
            request = SettleRequest(lane=self.sequence.name, number=number, age=age)
            with self._channel.stub(ClientsStub) as stub:
                return stub.Settle(request, _ANSWER_SECONDS, self._channel.metadata())

        give_up_at = time.monotonic() + _PENDING_SECONDS
        while True:
            settlement = self._channel.retrying(attempt, _RECONNECT_SECONDS)
            if settlement.state != Settlement.STATE_PENDING or time.monotonic() > give_up_at:
                return settlement


def _leaves_doubt(error: BaseException) -> bool:
    """Whether the call that this exception has ended may have taken effect all the same."""
    if isinstance(error, Error):  # Our other errors are the server's word that the call failed.
        return isinstance(error, CancelledError | DeadlineError | UnavailableError)
    return not isinstance(error, GeneratorExit)  # A `map` that is closed has counted its steps.
