"""Tensors in chunks, both ways."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from outboard import wire
from outboard.errors import OutOfMemoryError, ProtocolError
from outboard.transport.progress import progress_bar
from outboard.v1.graph_pb2 import TensorSpec


def upload(label: str, arrays: Sequence[np.ndarray]) -> Iterator[bytes]:
    with progress_bar(f"sending {label}", sum(array.nbytes for array in arrays)) as advance:
        for chunk in wire.chunks(arrays):
            yield chunk
            advance(len(chunk))


def download(
    label: str, specs: Sequence[TensorSpec], header: Any, rest: Iterator[Any]
) -> list[np.ndarray]:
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
