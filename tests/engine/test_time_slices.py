"""The queue in front of a device. tests/soak/fairness.py measures it under real load."""

import contextlib
import threading
import time
import types

import pytest

from outboard_protocol.errors import CancelledError
from outboard_server.execution.scheduling import time_slices
from outboard_server.execution.scheduling.callers import Interrupt
from outboard_server.execution.scheduling.time_slices import (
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


def test_a_long_slice_lets_others_in_and_a_wait_can_be_cancelled():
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


def inline(scheduler, user):
    return TimeSlice(scheduler, user, lambda: None, inline=True)


def test_a_step_is_inline_only_while_the_device_is_free():
    scheduler = Scheduler()
    with inline(scheduler, "a"), pytest.raises(WouldDelay):
        inline(scheduler, "a")


def test_with_company_only_shorter_steps_are_inline():
    scheduler = Scheduler()
    with inline(scheduler, "a") as alone:
        alone.expect_delay(0.002)
    with inline(scheduler, "b") as shared:
        shared.expect_delay(0.0002)
        with pytest.raises(WouldDelay):
            shared.expect_delay(0.002)


def test_a_user_who_is_ahead_of_a_busy_one_goes_through_the_queue(monkeypatch):
    monkeypatch.setattr(time_slices, "_RETURN_SECONDS", 60)  # Everyone comes straight back.
    scheduler = Scheduler()
    for user, seconds in [("behind", 0), ("behind", 0), ("ahead", 0.01)]:
        scheduler.acquire(user, lambda: None, inline=True)
        scheduler.release(user, seconds)
    with pytest.raises(WouldDelay):
        inline(scheduler, "ahead")
    with inline(scheduler, "behind"):
        assert not scheduler.waiting()


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=1000.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(time_slices, "time", clock)
    return clock


@pytest.mark.parametrize("is_inline", [False, True])
def test_an_inline_step_that_overruns_bars_others_for_a_hundred_times_as_long(clock, is_inline):
    scheduler = Scheduler()
    with TimeSlice(scheduler, "ada", lambda: None, is_inline):
        clock.now += 0.05
    clock.now += 4.9
    with pytest.raises(WouldDelay) if is_inline else contextlib.nullcontext():
        inline(scheduler, "ada")
    clock.now += 0.2
    inline(scheduler, "ada")


def test_an_inline_step_never_waits_for_a_user_who_is_slightly_behind(clock):
    scheduler = Scheduler()
    for user, seconds in [("behind", 0), ("behind", 0), ("ahead", 0.001)]:
        scheduler.acquire(user, lambda: None, inline=True)
        scheduler.release(user, seconds)

    def check():
        assert not scheduler.waiting()

    with TimeSlice(scheduler, "ahead", check, inline=True):
        clock.now += 0.001
    assert scheduler.seconds["ahead"] == pytest.approx(0.002)


def test_the_device_is_no_longer_kept_free_once_the_awaited_user_is_back(monkeypatch):
    monkeypatch.setattr(time_slices, "_RETURN_SECONDS", 60)
    scheduler, served = Scheduler(), []
    for user, seconds in [("behind", 0), ("behind", 0), ("ahead", 0.001)]:
        scheduler.acquire(user, lambda: None, inline=True)
        scheduler.release(user, seconds)

    def take(user):
        with TimeSlice(scheduler, user, lambda: None):
            served.append(user)

    threading.Thread(target=take, args=["ahead"], daemon=True).start()
    while not scheduler.waiting():
        time.sleep(0.001)
    time.sleep(0.2)  # The awaited user pays for this time, and so is no longer owed any.
    monkeypatch.setattr(time_slices, "_RETURN_SECONDS", 0.01)
    returning = threading.Thread(target=take, args=["behind"], daemon=True)
    returning.start()
    returning.join(30)
    assert served == ["ahead", "behind"]
