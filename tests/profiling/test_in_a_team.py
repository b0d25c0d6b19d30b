"""Profiles among other users, and far from the server."""

import concurrent.futures
import json

import numpy as np
import pytest
from click.testing import CliRunner

import outboard as ob
from outboard.cli import main
from support.jobs import FOREVER, counter, eventually
from support.proxy import Proxy

X = np.ones(1 << 18, np.float32)


def spinner(ws, **options):
    return ws.function(lambda n: ob.while_loop(lambda n: n > 0, lambda n: n + 0, n), **options)


def command(team, user, *words):
    return CliRunner().invoke(main, list(map(str, words)), env=team.environment(user)).stdout


def calls(team):
    return json.loads(command(team, "ada", "top", "--json"))["calls"]


def test_a_slow_network_shows_as_wire(team):
    with Proxy(team.address, delay=0.1) as far, ob.connect(far.address, team.token("ada")) as ada:
        seconds = ada.workspace("far").function(ob.exp).profile(X[:4]).seconds
    assert seconds.wire >= 0.2 > seconds.total - seconds.wire


def test_waiting_for_another_user_shows_as_queue(team):
    exp = team.connect("ada").workspace("waiting").function(ob.exp)
    assert exp.profile(X).seconds.queue == 0
    ws = team.connect("bob").workspace("busy")
    ws.feed("m", np.eye(1000, dtype=np.float32))
    job = ws.function(lambda: (ws["m"] @ ws["m"]).sum()).start(**FOREVER)
    try:
        eventually(lambda: exp.profile(X).seconds.queue > 0)
    finally:
        job.cancel()


def test_waiting_for_the_workspace_shows_as_queue(team):
    ws = team.connect("ada").workspace("in order")
    count = counter(ws)
    job = count.start(**FOREVER)
    try:
        eventually(lambda: count.profile().seconds.queue > 0)
    finally:
        job.cancel()


def test_a_reader_can_profile_even_a_step_that_assigns(team):
    ws, bob = team.connect("ada").workspace("shared"), team.connect("bob")
    counter(ws).save("count")
    ws.share("bob", "read")
    profile = bob.workspace("ada/shared").load_function("count").profile()
    assert [row.operator for row in profile.rows()] == ["Add"]
    assert ws.fetch("n") == 0


def test_it_takes_turns_and_can_be_cancelled(team):
    spin = spinner(team.connect("ada").workspace("endless"), timeout=60)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        profiling = threads.submit(spin.profile, np.int64(1))
        (call,) = eventually(lambda: calls(team))
        assert counter(team.connect("bob").workspace("other"))() == 1
        command(team, "ada", "cancel", call["number"])
        with pytest.raises(ob.CancelledError, match="cancelled by ada"):
            profiling.result()


def test_it_keeps_the_timeout_of_its_function(team):
    with pytest.raises(ob.DeadlineError):
        spinner(team.connect("ada").workspace("late"), timeout=0.2).profile(np.int64(1))


def test_its_runs_and_its_record_count_against_the_quota(team):
    team.token("poor", memory_quota=1 << 20)
    ws = team.connect("poor").workspace("small")
    with pytest.raises(ob.QuotaError, match="the run needs"):
        ws.function(lambda x: (x[:, None] * x).sum()).profile(X[:1024])

    @ws.function
    def count_down(n):  # The mask makes each trip a segment, with events of its own.
        return ob.while_loop(lambda n: n > 0, lambda n: n[None][n[None] > 0].sum() - 1, n)

    with pytest.raises(ob.QuotaError, match="poor's memory quota"):  # The record fills it.
        count_down.profile(np.int64(1000))
    assert count_down(np.int64(1000)) == 0
    assert count_down.profile(np.int64(10)).stretches > 10


def test_memory_is_that_of_the_arrays(team):
    def step(x):
        first, second = ob.exp(x), ob.sin(x)
        return ob.concatenate([first, second]).reshape(2, -1).max(axis=1)

    profile = team.connect("ada").workspace("memory").function(step).profile(X)
    rows = {row.operator: (row.written_bytes, row.live_bytes) for row in profile.rows()}
    size = X.nbytes
    assert rows == {
        "Exp": (size, size),
        "Sin": (size, 2 * size),
        "Concat": (2 * size, 4 * size),
        "Reshape": (0, 2 * size),
        "ReduceMax": (8, 2 * size + 8),
    }
    assert profile.peak_bytes == 4 * size
