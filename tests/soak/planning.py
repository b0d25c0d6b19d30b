"""One user's small steps while another's huge graph is planned: python tests/soak/planning.py

The server has the real CUDA back end over the host's stand-in for a GPU. Each user is a process.
It prints the figures, and fails if the 99th percentile is 50 ms or more.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

import outboard as ob
from support import servers

OPERATORS = 50_000


class EmulatedServer(servers.TeamServer):
    program = (
        "-c",
        """
from outboard.cli import main
from outboard_server.execution import opening
from support.host_gpu import HostDriver

opening.find_gpus = lambda kernel_cache: {"cuda:0": HostDriver}
main()
""",
    )


def plan_huge_graph(address, token):
    """Gives when the server began to work on it, and when it had the result."""

    def chain(x):
        y = x
        for _ in range(OPERATORS // 2):
            y = ob.sin(y) + x
        started.append(time.time())
        return ob.grad(y.sum(), x)

    started = []
    with ob.connect(address, token) as client:
        slope = client.workspace("huge").function(chain)(np.zeros(4, np.float32))
    assert slope.tolist() == [OPERATORS // 2 + 1] * 4
    return started[0], time.time()


def main():
    os.chdir(servers.TESTS)
    with (
        tempfile.TemporaryDirectory() as data,
        EmulatedServer(data, "--device", "cuda") as server,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        step = server.connect("small").workspace("w").function(lambda x: (x @ x).sum())
        step(x := np.ones((32, 32), np.float32))
        huge, calls = process.submit(plan_huge_graph, server.address, server.token("huge")), []
        while not huge.done():
            before = time.time()
            step(x)
            calls.append((before, time.time() - before))
            time.sleep(0.01)
    start, end = huge.result()
    latencies = [seconds for at, seconds in calls if start <= at <= end]
    median, p99, most = np.percentile(latencies, [50, 99, 100]) * 1000
    print(f"{OPERATORS:,} operators and their gradient took {end - start:.1f} s; meanwhile")
    print(f"{len(latencies)} small steps took {median:.1f} ms (median), {p99:.1f} ms (p99)")
    print(f"and at most {most:.0f} ms")
    return p99 < 50


if __name__ == "__main__":
    sys.exit(not main())
