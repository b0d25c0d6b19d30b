"""The queue in front of a device. tests/soak/fairness.py measures it under real load."""

import threading
import time

import pytest

from outboard_protocol.errors import CancelledError
from outboard_server.execution.scheduling.interrupt import Interrupt
from outboard_server.execution.scheduling.time_slices import (
    InlineSlice,
    Scheduler,
    TimeSlice,
    WouldDelay,
)


def queue_up(scheduler, users, seconds):
    """Lets them all wait, in order, and gives the order in which they are served."""
    served = []

    def take(user):
        scheduler.acquire(user, lambda: None)
        served.append(user)
        scheduler.release(user, seconds[user])

    scheduler.acquire("doorman", lambda: None)
    threads = [threading.Thread(target=take, args=[user]) for user in users]
    for count, thread in enumerate(threads, 1):
        thread.start()
        while scheduler.waiting().total() < count:
            time.sleep(0.001)
    scheduler.release("doorman", 0)
    for thread in threads:
        thread.join()
    return "".join(served)


def test_users_share_time_however_many_calls_they_queue():
    assert queue_up(Scheduler(), "aaaaaabb", {"a": 1, "b": 1}) == "ababaaaa"
    assert queue_up(Scheduler(), "aabbbbbb", {"a": 3, "b": 1}) == "abbbabbb"


def test_being_idle_earns_no_lasting_credit():
    scheduler = Scheduler()
    queue_up(scheduler, "a" * 20, {"a": 1})
    assert queue_up(scheduler, "aabbbb", {"a": 1, "b": 1}) == "bbabab"


def test_a_long_turn_lets_others_in_and_a_wait_can_be_cancelled():
    scheduler, interrupt, done = Scheduler(), Interrupt(), threading.Event()

    def short():
        with TimeSlice(scheduler, "b", lambda: None):
            done.set()

    with TimeSlice(scheduler, "a", lambda: None) as long:
        threading.Thread(target=short).start()
        while not done.is_set():
            long.yield_point()
        threading.Timer(0.01, interrupt.cancel).start()
        with pytest.raises(CancelledError):
            scheduler.acquire("c", interrupt.check)
    assert not scheduler.waiting()


def test_a_brief_turn_is_only_for_a_user_who_has_the_device_alone():
    scheduler = Scheduler()
    with InlineSlice(scheduler, "a", lambda: None), pytest.raises(WouldDelay):
        InlineSlice(scheduler, "a", lambda: None).__enter__()
    with pytest.raises(WouldDelay):
        InlineSlice(scheduler, "b", lambda: None).__enter__()
    assert list(scheduler.seconds) == ["a"]


def test_a_brief_turn_that_overruns_bars_the_next_for_a_hundred_times_as_long():
    scheduler = Scheduler()
    with InlineSlice(scheduler, "ada", lambda: None):
        time.sleep(0.05)
    assert scheduler.no_brief_until > time.monotonic() + 3
    with pytest.raises(WouldDelay), InlineSlice(scheduler, "ada", lambda: None):
        pass
