"""The memory that a very large transfer takes: each end should hold the array only once."""

import os
from collections.abc import Iterator

import numpy as np

import outboard as ob
from benchmarks.bench import Bench
from benchmarks.children import Child
from benchmarks.figures import Figure, Row
from benchmarks.machine import peak_memory


def memory(bench: Bench) -> Iterator[Row]:
    nbytes = bench.sizes.largest_transfer_bytes
    with (
        bench.fresh_server("cpu") as server,
        Child(_feed_and_fetch, server.address, server.token, nbytes) as client,
    ):
        peaks = {"client": client.receive(), "server": peak_memory(server.process.pid)}
    for end, peak in peaks.items():
        name = f"Feed and fetch of {nbytes >> 20} MiB, {end}'s peak"
        yield Row(name, Figure(peak), "the array", Figure(nbytes), unit="B")


def _feed_and_fetch(address: str, token: str, nbytes: int) -> Iterator[int]:
    with ob.connect(address, token) as client:
        ws = client.workspace("large")
        ws.feed("x", np.ones(nbytes, np.uint8))
        fetched = ws.fetch("x")
    np.testing.assert_equal([fetched.size, fetched.min(), fetched.max()], [nbytes, 1, 1])
    yield peak_memory(os.getpid())
