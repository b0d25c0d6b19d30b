"""Measures turns under load, on a server of its own: python tests/soak/fairness.py [SECONDS]

Each user is a process. It prints the figures, and fails if one misses its target.
"""

import contextlib
import itertools
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

import outboard as ob
from support.servers import TeamServer


def products(ws, count):
    ws.feed("x", np.eye(256, dtype=np.float32))

    @ws.function
    def step():
        y = ws["x"]
        for _ in range(count):
            y = y @ ws["x"]
        return y.sum()

    step()
    return step


def until(deadline):
    return itertools.takewhile(lambda _: time.time() < deadline, itertools.repeat(()))


def flood(client, start, end, count, pipelines):
    """Gives the number of matrix products done."""
    steps = [products(client.workspace(f"flood{k}"), count) for k in range(pipelines)]
    time.sleep(max(0, start - time.time()))

    def run(step):
        with step.map(itertools.repeat(())) as results:
            return sum(1 for _ in zip(until(end), results, strict=False))

    with ThreadPoolExecutor(pipelines) as threads:
        return count * sum(threads.map(run, steps))


def loop_endlessly(client, start, end):
    ws = client.workspace("loop")

    @ws.function(timeout=end - time.time())
    def spin():
        return ob.while_loop(lambda n: n >= 0, lambda n: n + 1, 0)

    with contextlib.suppress(ob.DeadlineError):
        spin()


def compile_large_graphs(client, start, end):
    """Gives how many."""

    def chain(x):
        y = x
        for _ in range(5000):
            y = ob.sin(y) + x
        return ob.grad(y.sum(), x)

    function = client.workspace("compile").function(chain)
    return len([function(np.ones(size, np.float32)) for size, _ in enumerate(until(end), 2)])


def take_small_steps(client, start, end):
    """Gives their latencies."""
    step = products(client.workspace("small"), 1)
    time.sleep(max(0, start - time.time()))
    latencies = []
    for _ in until(end):
        before = time.perf_counter()
        step()
        latencies.append(time.perf_counter() - before)
        time.sleep(0.01)
    return latencies


def as_user(address, token, work, *arguments):
    with ob.connect(address, token) as client:
        return work(client, *arguments)


def together(server, seconds, *works):
    start = time.time() + 3
    with ProcessPoolExecutor(len(works), multiprocessing.get_context("spawn")) as processes:
        running = [
            processes.submit(
                as_user,
                server.address,
                server.token(f"user{k}"),
                work,
                start,
                start + seconds,
                *more,
            )
            for k, (work, *more) in enumerate(works)
        ]
        return [future.result() for future in running]


def main(seconds=20.0):
    with tempfile.TemporaryDirectory() as data, TeamServer(Path(data)) as server:
        with server.connect("calibration") as client:
            step, before = products(client.workspace("w"), 100), time.perf_counter()
            step()
            in_10_ms = max(2, round(100 * 0.01 / (time.perf_counter() - before)))

        load = [(flood, in_10_ms, 1), (loop_endlessly,), (compile_large_graphs,)]
        flooded, _, graphs, latencies = together(server, seconds, *load, (take_small_steps,))
        median, p99 = np.percentile(latencies, [50, 99]) * 1000
        print(
            f"beside {flooded // in_10_ms} steps of 10 ms, a loop and {graphs} large compilations,"
        )
        print(f"{len(latencies)} small steps took {median:.1f} ms (median) and {p99:.1f} ms (p99)")

        many, one = together(server, seconds, (flood, 4 * in_10_ms, 8), (flood, in_10_ms, 1))
        print(f"8 pipelines of 40 ms steps did {many / one:.2f} times the work of 1 of 10 ms steps")
    return p99 < 100 and 1 / 1.2 < many / one < 1.2


if __name__ == "__main__":
    sys.exit(not main(*map(float, sys.argv[1:])))
