"""Many clients on a server of its own: python tests/soak/crowd.py [CLIENTS] [SECONDS]

Their workspaces total twice the device's memory. It fails on a wrong answer, an error, or memory
that grows.
"""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.servers import TeamServer

ELEMENTS = 1 << 17  # of int32, in each workspace


def work(client, number, deadline):
    """Gives the number of rounds, each of which checks every answer against a count."""
    with client:
        ws = client.workspace(f"crowd{number}")
        ws.feed("w", np.full(ELEMENTS, number, np.int32))
        rng, expected, rounds = np.random.default_rng(number), number, 0

        @ws.function
        def add(amount):
            ws["w"] += amount
            return ws["w"].min(), ws["w"].max()

        while time.monotonic() < deadline:
            amounts = rng.integers(9, size=5, dtype=np.int32)
            results = [add(amounts[0]), *add.map(zip(amounts[1:]))]
            assert results == [(total, total) for total in expected + amounts.cumsum()]
            expected += amounts.sum()
            assert (ws["w"] - ws.tensor(np.int32(1))).max().item() == expected - 1
            array = ws.fetch("w")
            assert (array == expected).all()
            ws.feed("w", array)
            rounds += 1
        return rounds


def main(clients=64, seconds=120):
    memory = str(clients * ELEMENTS * 4 // 2)
    with (
        tempfile.TemporaryDirectory() as data,
        TeamServer(Path(data), "--device", "cpu", "--memory", memory) as server,
        ThreadPoolExecutor(clients) as threads,
    ):
        connected = [server.connect(f"user{number % 8}") for number in range(clients)]
        deadline = time.monotonic() + seconds
        running = [threads.submit(work, client, k, deadline) for k, client in enumerate(connected)]
        resident = []
        while time.monotonic() < deadline:
            resident.append(psutil.Process(server.process.pid).memory_info().rss / 2**20)
            time.sleep(seconds / 100)
        rounds = [future.result() for future in running]
    quarters = [max(part) for part in np.array_split(resident, 4)]
    print(f"{clients} clients did {sum(rounds)} rounds, {min(rounds)} at least, with no error")
    print("the server's peak memory by quarter:", *(f"{mib:.0f} MiB" for mib in quarters))
    return quarters[3] < 1.2 * quarters[1]


if __name__ == "__main__":
    sys.exit(not main(*map(int, sys.argv[1:])))
