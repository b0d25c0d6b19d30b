import concurrent.futures
import time

import numpy as np
import pytest

import outboard as ob
from outboard._src.transport.remote_graph import StepOptions
from outboard_protocol import wire
from support import servers
from support.proxy import Proxy


def counter(ws):
    ws.feed("count", 0)

    @ws.function
    def increment():
        ws["count"] += 1
        return ws["count"]

    return increment


@pytest.fixture
def flaky(server, ws):
    """The test's workspace through a proxy, and that proxy."""
    with Proxy(server.address) as proxy, ob.connect(proxy.address, server.token) as client:
        yield client.workspace(ws.name), proxy


@pytest.mark.parametrize("how", ["calls", "map"])
def test_1000_increments_through_random_cuts_end_at_exactly_1000(flaky, how):
    ws, proxy = flaky
    increment = counter(ws)
    proxy.cut_chance = 0.1 if how == "map" else 0.02  # its steps share messages
    results = increment.map([()] * 1000) if how == "map" else (increment() for _ in range(1000))
    assert list(results) == list(range(1, 1001))
    assert ws.fetch("count") == 1000
    assert proxy.cuts >= 10


def test_evaluations_between_updates_give_their_own_results_through_cuts(flaky):
    ws, proxy = flaky
    increment = counter(ws)
    step = ws.function(lambda trains: increment() if trains else ws["count"])
    proxy.cut_chance = 0.1
    steps = step.map([(False,), (True,)] * 300)
    assert list(steps) == [(number + 1) // 2 for number in range(600)]
    assert (steps.committed, proxy.cuts >= 5) == (600, True)


def test_transfers_and_eager_tensors_survive_cuts(flaky):
    ws, proxy = flaky
    total = ws.tensor(0)
    proxy.cut_chance = 0.02
    for number in range(60):
        ws.feed("x", np.full(20_000, number))
        assert (ws.fetch("x") == number).all()
        total += ws["x"][0]
        ws.delete("x")
    assert total.item() == sum(range(60))
    assert proxy.cuts >= 10


def test_an_idle_client_keeps_its_tensors_through_a_cut():
    with (
        servers.running() as server,
        Proxy(server.address) as proxy,
        ob.connect(proxy.address, server.token) as client,
    ):
        x = client.workspace("w").tensor(2)
        proxy.cut()
        time.sleep(wire.SESSION_GRACE_SECONDS + 1)
        assert x.item() == 2


def test_repeats_go_on_where_a_cut_left_them(flaky):
    ws, proxy = flaky
    increment = counter(ws)
    increment()
    ((traced,),) = increment._traces._traces.values()
    with concurrent.futures.ThreadPoolExecutor() as threads:
        running = threads.submit(traced.graph.run, [], StepOptions(repeats=4999))
        for _ in range(3):
            time.sleep(0.03)
            proxy.cut()
        assert running.result() == [5001]


def test_a_client_carries_on_through_a_clean_restart(tmp_path):
    with servers.TeamServer(tmp_path) as server, server.connect("ada") as client:
        ws = client.workspace("w")
        increment = counter(ws)
        with concurrent.futures.ThreadPoolExecutor() as threads:
            restart = None
            for expected, count in enumerate(increment.map(iter(tuple, None)), 1):
                assert count == expected
                restart = restart or threads.submit(lambda: (server.stop(), server.start()))
                if restart.done():
                    break
        restart.result()
        assert increment() == ws.fetch("count") > expected


@pytest.mark.parametrize("next_call", ["step", "fetch", "map"])
def test_a_client_is_told_once_if_a_crash_undid_what_it_saw(tmp_path, next_call):
    with servers.TeamServer(tmp_path) as server, server.connect("ada") as client:
        ws, untouched = client.workspace("w"), client.workspace("untouched")
        increment = counter(ws)
        increment()
        ws.save()
        increment()
        server.kill()
        server.start()
        with server.connect("ada") as newcomer:  # whose changes must not hide the loss
            for _ in range(3):
                newcomer.workspace("w").feed("other", 0)
        calls = {"step": increment, "fetch": lambda: ws.fetch("count")}
        with pytest.raises(ob.RolledBackError, match="are lost"):
            calls.get(next_call, lambda: list(increment.map([()] * 5)))()
        assert untouched.blobs() == {}
        assert increment() == 2


def test_a_step_with_many_repeats_lets_other_calls_in(ws):
    increment = counter(ws)
    increment()
    ((traced,),) = increment._traces._traces.values()
    with concurrent.futures.ThreadPoolExecutor() as threads:
        running = threads.submit(traced.graph.run, [], StepOptions(repeats=2**60, timeout=3))
        while ws.fetch("count") == 1:
            pass
        assert not running.done()
        assert isinstance(running.exception(), ob.DeadlineError)
