"""What the wire costs: a call, a large transfer, and a pipeline over a slow link."""

from collections.abc import Callable, Iterator

import numpy as np

from benchmarks.bench import Bench
from benchmarks.figures import Figure, Row, Target
from benchmarks.peers.bare_grpc import BareGrpc
from benchmarks.proxy import delaying_proxy
from benchmarks.timing import interleaved_seconds, timed

_ROUND_TRIP_SECONDS = 0.020
_TRANSFERS = 3
_SMALL = np.arange(4, dtype=np.float32)


def trivial_call(bench: Bench) -> Iterator[Row]:
    data = _SMALL.tobytes()
    with bench.server.workspace() as ws, BareGrpc() as bare:
        increment = ws.function(lambda x: x + 1)
        first_call, result = timed(lambda: increment(_SMALL))
        np.testing.assert_equal([result, bare.echo(data)], [_SMALL + 1, data])
        ours, theirs = interleaved_seconds(
            [lambda: increment(_SMALL), lambda: bare.echo(data)], bench.options.seconds
        )
    target = Target("at most", 1.25)
    yield Row("Trivial call", Figure(ours, first_call), "grpcio echo", Figure(theirs), target)


def feed_and_fetch(bench: Bench) -> Iterator[Row]:
    nbytes = bench.sizes.transfer_bytes
    array = np.random.default_rng(0).random(nbytes // 4, np.float32)

    def row(what: str, *transfers: Callable[[], object]) -> Row:
        seconds = [[timed(transfer)[0] for transfer in transfers] for _ in range(_TRANSFERS)]
        ours, theirs = (Figure(float(rate)) for rate in nbytes / np.median(seconds, axis=0))
        name = f"{what} of {nbytes >> 20} MiB"
        return Row(name, ours, "grpcio stream", theirs, Target("at least", 0.8), "B/s")

    with bench.server.workspace() as ws, BareGrpc(nbytes) as bare:
        ws.feed("x", array)
        bare.feed(array)
        for fetched in (ws.fetch("x"), bare.fetch().view(array.dtype)):
            if not np.array_equal(fetched, array):
                raise ValueError("the array came back changed")
        yield row("Feed", lambda: ws.feed("x", array), lambda: bare.feed(array))
        yield row("Fetch", lambda: ws.fetch("x"), bare.fetch)


def distant_map(bench: Bench) -> Iterator[Row]:
    server, batches = bench.server, [(_SMALL,)]
    with (
        server.workspace() as ws,
        delaying_proxy(server.address, _ROUND_TRIP_SECONDS) as address,
        server.connect(address) as distant,
    ):
        increment = distant.workspace(ws.name).function(lambda x: x + 1)
        np.testing.assert_equal(list(increment.map(batches * 2)), [_SMALL + 1] * 2)
        mapped = Figure(1 / bench.map_seconds(increment, batches))
        single = Figure(1 / bench.call_seconds(increment, batches))
    name = f"map with a round trip of {_ROUND_TRIP_SECONDS * 1000:g} ms"
    yield Row(name, mapped, "single calls", single, Target("at least", 10), "steps/s")
