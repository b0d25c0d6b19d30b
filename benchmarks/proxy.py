"""A TCP proxy on loopback that delays whatever passes, as a distant link would."""

import asyncio
import contextlib
import threading
from collections.abc import Iterator

from benchmarks.children import Child


@contextlib.contextmanager
def delaying_proxy(target: str, round_trip: float) -> Iterator[str]:
    """Gives its address. It has a process of its own, so it takes no time from the client."""
    with Child(_serve, target, round_trip / 2) as child:
        yield child.receive()


def _serve(target: str, delay: float) -> Iterator[str]:
    host, _, port = target.rpartition(":")
    loop = asyncio.new_event_loop()

    async def relay(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        with contextlib.suppress(ConnectionError):
            while data := await source.read(1 << 16):
                loop.call_later(delay, sink.write, data)
        loop.call_later(delay, sink.close)

    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection(host, int(port))
        await asyncio.gather(relay(reader, far_writer), relay(far_reader, writer))

    server = loop.run_until_complete(asyncio.start_server(accept, "127.0.0.1", 0))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
