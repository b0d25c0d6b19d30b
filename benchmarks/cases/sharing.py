"""Whether running short steps on the event loop is worth its code, with one user and with two."""

import contextlib
import statistics
from collections.abc import Iterator

import numpy as np

import outboard as ob
from benchmarks.bench import Bench
from benchmarks.children import Child
from benchmarks.figures import Figure, Row, Target
from benchmarks.server import Server
from benchmarks.timing import median_seconds


def inline_steps(bench: Bench) -> Iterator[Row]:
    with (
        Server(bench.device, bench.kernel_cache, "benchmarks.peers.threads_only") as threads_only,
        contextlib.ExitStack() as children,
    ):
        teams = [
            [
                children.enter_context(Child(_user, server.address, token, bench.options.seconds))
                for token in (server.token, server.second_token)
            ]
            for server in (bench.server, threads_only)
        ]
        for team in teams:
            for user in team:
                user.receive()
        for count, name in enumerate(["Trivial call, one user", "Trivial call, two users"], 1):
            ours, theirs = (Figure(_seconds_per_call(team[:count])) for team in teams)
            yield Row(name, ours, "every step on a thread", theirs, Target("at most", 0.9))


def _seconds_per_call(users: list[Child]) -> float:
    for user in users:
        user.resume()
    return statistics.mean([user.receive() for user in users])


def _user(address: str, token: str, seconds: float) -> Iterator[float | None]:
    """Yield once it is ready, and then the time of a call whenever it is resumed."""
    with ob.connect(address, token) as client:
        increment, x = client.workspace("sharing").function(lambda x: x + 1), np.ones(4, np.float32)
        increment(x)
        yield None
        while True:
            yield median_seconds(lambda: increment(x), seconds)
