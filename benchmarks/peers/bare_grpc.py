"""grpcio by itself: a threaded server in a child process, with no authentication and no checks."""

import contextlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
from google.protobuf.wrappers_pb2 import BytesValue

from benchmarks.children import Child

_CHUNK_BYTES = 1 << 20  # larger ones are slower
_SERVICE = "benchmark.Bare"
_CODEC = BytesValue.SerializeToString, BytesValue.FromString


class BareGrpc(contextlib.ExitStack):
    """The server keeps one array, of `nbytes` bytes."""

    def __init__(self, nbytes: int = 0) -> None:
        super().__init__()
        self._nbytes = nbytes
        address = self.enter_context(Child(_serve, nbytes)).receive()
        direct = [("grpc.enable_http_proxy", 0)]
        channel = self.enter_context(grpc.insecure_channel(address, direct))
        self._echo = channel.unary_unary(f"/{_SERVICE}/Echo", *_CODEC)
        self._feed = channel.stream_unary(f"/{_SERVICE}/Feed", *_CODEC)
        self._fetch = channel.unary_stream(f"/{_SERVICE}/Fetch", *_CODEC)

    def echo(self, data: bytes) -> bytes:
        return self._echo(BytesValue(value=data)).value

    def feed(self, array: np.ndarray) -> None:
        self._feed(_chunks(array))

    def fetch(self) -> np.ndarray:
        return _assembled(self._fetch(BytesValue()), self._nbytes)


class _Service:
    def __init__(self, nbytes: int) -> None:
        self._array = np.empty(nbytes, np.uint8)

    def echo(self, request: BytesValue, _: object) -> BytesValue:
        return request

    def feed(self, chunks: Iterable[BytesValue], _: object) -> BytesValue:
        self._array = _assembled(chunks, self._array.nbytes)
        return BytesValue()

    def fetch(self, request: BytesValue, _: object) -> Iterator[BytesValue]:
        return _chunks(self._array)


def _serve(nbytes: int) -> Iterator[str]:
    service, codec = _Service(nbytes), _CODEC[::-1]
    methods = {
        "Echo": grpc.unary_unary_rpc_method_handler(service.echo, *codec),
        "Feed": grpc.stream_unary_rpc_method_handler(service.feed, *codec),
        "Fetch": grpc.unary_stream_rpc_method_handler(service.fetch, *codec),
    }
    server = grpc.server(
        ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler(_SERVICE, methods)]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"127.0.0.1:{port}"


def _chunks(array: np.ndarray) -> Iterator[BytesValue]:
    data = array.view(np.uint8)
    for start in range(0, len(data), _CHUNK_BYTES):
        yield BytesValue(value=data[start : start + _CHUNK_BYTES].tobytes())


def _assembled(chunks: Iterable[BytesValue], nbytes: int) -> np.ndarray:
    array, start = np.empty(nbytes, np.uint8), 0
    for chunk in chunks:
        data = np.frombuffer(chunk.value, np.uint8)
        array[start : start + len(data)] = data
        start += len(data)
    return array
