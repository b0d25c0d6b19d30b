"""An inline step runs on the event loop, and what could keep other clients waiting does not."""

import concurrent.futures
import itertools
import json
import subprocess
import sys

import numpy as np
import pytest

import outboard as ob
from support import servers

NO_TIME = np.zeros(1)


@pytest.fixture(scope="module")
def client():
    pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
    command = [sys.executable, "-m", "support.telltale"]
    with subprocess.Popen(command, cwd=servers.TESTS, **pipes) as process:
        report = json.loads(process.stdout.readline())
        with ob.connect(report["address"], report["token"], timeout=60) as connected:
            yield connected


def counter(ws, **options):
    """A function that gives whether it ran on the event loop, and counts its calls in a blob."""
    ws.feed("count", 0)

    def count(seconds):
        ws["count"] += 1
        return seconds.sum() > 0

    return ws.function(count, **options)


def warm_up(function):
    """Gives the number of calls that it took. On a busy machine even a short run may be slow."""
    return next(calls for calls in itertools.count(1) if function(NO_TIME))


def test_a_step_moves_to_the_loop_once_it_is_known_to_be_short(ws):
    step = counter(ws)
    assert not step(np.zeros(7))
    calls = warm_up(step)
    assert not step(np.zeros(8))  # another plan cache key
    assert ws.fetch("count") == calls + 2


def test_a_run_that_turns_long_starts_again_on_a_thread_and_commits_once(ws):
    step = counter(ws)
    calls = warm_up(step)
    assert not step(np.full(1, 0.05))
    assert not step(NO_TIME)  # by then it is known as a long one
    assert ws.fetch("count") == calls + 2


def test_others_are_served_during_a_run_that_turns_long(client, ws):
    step, other = counter(ws), counter(client.workspace("other"))
    warm_up(other)
    warm_up(step)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        endless = threads.submit(step, np.full(1, np.inf))
        while any(other(NO_TIME) for _ in range(10)):  # until they share the device with it
            pass
        assert not endless.done()
        client.delete_workspace(ws.name)
        with pytest.raises(ob.WorkspaceNotFoundError):
            endless.result()


def test_a_blob_is_not_brought_to_the_device_on_the_loop(ws):
    step = counter(ws)
    warm_up(step)
    ws.delete("count")
    ws.feed("count", 10)
    assert not step(NO_TIME)
    assert ws.fetch("count") == 11


def test_a_run_of_several_segments_stays_off_the_loop(ws):
    ws.feed("mask", np.array([True, False]))
    step = ws.function(lambda seconds: ob.ones(2)[~ws["mask"]].sum() > seconds.sum())
    assert not any(step(NO_TIME) for _ in range(20))


def test_inline_steps_meet_their_deadline_and_leave_a_fork_alone(client, ws):
    step = counter(ws, timeout=0.5)
    calls = warm_up(step)
    fork = ws.fork("before")
    later = warm_up(step)
    with pytest.raises(ob.DeadlineError):
        step(np.full(1, np.inf))
    assert (fork.fetch("count"), ws.fetch("count")) == (calls, calls + later)
