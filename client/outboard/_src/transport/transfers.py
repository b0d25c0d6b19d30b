"""Sends and receives tensors in chunks."""

import mmap
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import grpc
import numpy as np

from outboard._src.transport.progress import progress_bar, with_progress
from outboard_protocol import framing, wire
from outboard_protocol.errors import OutOfMemoryError, ProtocolError
from outboard_protocol.graph import EncodedGraph
from outboard_protocol.v1 import service_pb2 as pb
from outboard_protocol.v1.graph_pb2 import DTYPE_UINT8, TensorSpec

_Message = TypeVar("_Message")

_CHUNKS_RESIDENT = 16


class FramedStub:
    """The calls whose tensors go through `framing`: bytes go in, and frames come out."""

    def __init__(self, channel: grpc.Channel) -> None:
        service = "/outboard.v1.Outboard"
        self.Feed = channel.stream_unary(f"{service}/Feed", None, pb.FeedResponse.FromString)
        self.Fetch = channel.unary_stream(
            f"{service}/Fetch", pb.FetchRequest.SerializeToString, framing.FETCH_RESPONSES.read
        )
        self.Run = channel.stream_stream(f"{service}/Run", None, framing.RUN_RESPONSES.read)


def upload(label: str, arrays: Sequence[np.ndarray], chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Pass the arrays' chunks on, showing progress and keeping a memmap from filling memory."""
    nbytes = sum([array.nbytes for array in arrays])
    mappings = list(filter(None, map(_mapping_behind, arrays)))
    for number, chunk in enumerate(with_progress(f"sending {label}", nbytes, chunks), 1):
        yield chunk
        if number % _CHUNKS_RESIDENT == 0:
            for mapping in mappings:
                mapping.madvise(mmap.MADV_DONTNEED)


def _mapping_behind(array: Any) -> mmap.mmap | None:
    """Return the file mapping of a memmap, if its pages can be dropped and read again."""
    while isinstance(array, np.ndarray) and hasattr(mmap, "MADV_DONTNEED"):
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return None if array.mode == "c" else array.base  # Mode "c" has changes in memory.
        array = array.base
    return None


def header_of(responses: Iterator[_Message]) -> _Message:
    for header in responses:
        return header
    raise ProtocolError("the server answered with nothing")


def download(
    label: str, specs: Sequence[TensorSpec], header: Any, rest: Iterator[Any]
) -> list[np.ndarray]:
    """Assemble arrays from the data of `header` and of as many further messages as it takes."""
    try:
        assembler = wire.Assembler([wire.decode_spec(spec) for spec in specs])
    except MemoryError as error:
        raise OutOfMemoryError(f"the client has no room for {label}: {error}") from None
    assembler.add(header.data)
    if assembler.missing:
        with progress_bar(f"receiving {label}", assembler.missing) as advance:
            while assembler.missing:
                message = next(rest, None)
                if message is None:
                    raise ProtocolError(f"the server stopped in the middle of {label}")
                chunk = message.data
                assembler.add(chunk)
                advance(len(chunk))
    return assembler.arrays()


def download_bytes(label: str, nbytes: int, header: Any, rest: Iterator[Any]) -> memoryview:
    return download(label, [TensorSpec(dtype=DTYPE_UINT8, shape=[nbytes])], header, rest)[0].data


def download_graph(label: str, responses: Iterator[Any]) -> tuple[Any, EncodedGraph]:
    """Return the header, which has `graph_bytes` and `constants`, and the graph that follows."""
    header = header_of(responses)
    as_bytes = TensorSpec(dtype=DTYPE_UINT8, shape=[header.graph_bytes])
    serialized, *constants = download(label, [as_bytes, *header.constants], header, responses)
    return header, EncodedGraph(serialized.tobytes(), constants)
