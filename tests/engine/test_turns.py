"""The queue in front of a device. tests/soak/fairness.py measures it under real load."""

import threading
import time

import pytest

from outboard.errors import CancelledError
from outboard_server.scheduling.interrupt import Interrupt
from outboard_server.scheduling.turns import BriefTurn, Turn, Turns, WouldDelay


def queue_up(turns, users, seconds):
    """Lets them all wait, in order, and gives the order in which they are served."""
    served = []

    def take(user):
        turns.acquire(user, lambda: None)
        served.append(user)
        turns.release(user, seconds[user])

    turns.acquire("doorman", lambda: None)
    threads = [threading.Thread(target=take, args=[user]) for user in users]
    for count, thread in enumerate(threads, 1):
        thread.start()
        while turns.waiting().total() < count:
            time.sleep(0.001)
    turns.release("doorman", 0)
    for thread in threads:
        thread.join()
    return "".join(served)


def test_users_share_time_however_many_calls_they_queue():
    assert queue_up(Turns(), "aaaaaabb", {"a": 1, "b": 1}) == "ababaaaa"
    assert queue_up(Turns(), "aabbbbbb", {"a": 3, "b": 1}) == "abbbabbb"


def test_being_idle_earns_no_lasting_credit():
    turns = Turns()
    queue_up(turns, "a" * 20, {"a": 1})
    assert queue_up(turns, "aabbbb", {"a": 1, "b": 1}) == "bbabab"


def test_a_long_turn_lets_others_in_and_a_wait_can_be_cancelled():
    turns, interrupt, done = Turns(), Interrupt(), threading.Event()

    def short():
        with Turn(turns, "b", lambda: None):
            done.set()

    with Turn(turns, "a", lambda: None) as long:
        threading.Thread(target=short).start()
        while not done.is_set():
            long.checkpoint()
        threading.Timer(0.01, interrupt.cancel).start()
        with pytest.raises(CancelledError):
            turns.acquire("c", interrupt.check)
    assert not turns.waiting()


def test_a_brief_turn_is_only_for_a_user_who_has_the_device_alone():
    turns = Turns()
    with BriefTurn(turns, "a", lambda: None), pytest.raises(WouldDelay):
        BriefTurn(turns, "a", lambda: None).__enter__()
    with pytest.raises(WouldDelay):
        BriefTurn(turns, "b", lambda: None).__enter__()
    assert list(turns.seconds) == ["a"]


def test_a_brief_turn_that_overruns_bars_the_next_for_a_hundred_times_as_long():
    turns = Turns()
    with BriefTurn(turns, "ada", lambda: None):
        time.sleep(0.05)
    assert turns.no_brief_until > time.monotonic() + 3
    with pytest.raises(WouldDelay), BriefTurn(turns, "ada", lambda: None):
        pass
