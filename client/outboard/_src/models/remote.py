"""The calls of the Models service, in terms of files, arrays and graphs."""

import contextlib
import functools
import itertools
import queue
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from outboard._src.models.definition import Definition
from outboard._src.models.onnx_file import OnnxFile
from outboard._src.transport import transfers
from outboard._src.transport.channel import Metadata
from outboard._src.transport.progress import with_progress
from outboard._src.transport.remote import RemoteWorkspace
from outboard_protocol import graph as graphs
from outboard_protocol import limits, wire
from outboard_protocol.disk import replacing
from outboard_protocol.errors import Error, ProtocolError, quoted
from outboard_protocol.limits import check_model_name
from outboard_protocol.v1 import models_pb2 as pb
from outboard_protocol.v1.models_pb2_grpc import ModelsStub


class RemoteModels:
    def __init__(self, workspace: RemoteWorkspace) -> None:
        self._workspace = workspace

    def names(self) -> list[str]:
        return list(self._workspace.call(ModelsStub, "ListModels", pb.ListModelsRequest()).names)

    def load(self, name: str, file: OnnxFile, replace: bool) -> None:
        attempt = functools.partial(self._load, name, file, replace)
        self._workspace.send(ModelsStub, "LoadModel", attempt, lost_result=lambda: None)

    def _load(self, name: str, file: OnnxFile, replace: bool, metadata: Metadata) -> None:
        """Send the file, and then the ranges of external data that the server asks for."""
        wanted: queue.SimpleQueue[tuple[int, Iterable[bytes]]] = queue.SimpleQueue()
        failures: list[Error] = []

        def requests() -> Iterator[pb.LoadModelRequest]:
            yield pb.LoadModelRequest(name=name, replace=replace, file_bytes=file.nbytes)
            try:
                yield from messages(file.path.name, file.nbytes, file.chunks())
                yield from messages(f"the weights of {file.path.name}", *wanted.get())
            except Error as error:  # gRPC would swallow it. The server refuses the short upload.
                failures.append(error)

        def messages(label: str, nbytes: int, chunks: Iterable[bytes]) -> Iterator[Any]:
            for chunk in with_progress(f"sending {label}", nbytes, chunks):
                yield pb.LoadModelRequest(data=chunk)

        try:
            with self._workspace.attempting(ModelsStub, "LoadModel", requests, metadata) as call:
                ranges = transfers.header_of(call).external
                wanted.put((sum(part.length for part in ranges), file.external_chunks(ranges)))
        except Error as error:
            raise failures[0] if failures else error from None
        finally:
            wanted.put((0, []))  # Otherwise gRPC's thread could wait for ever.

    def get(self, name: str, known: Definition | None = None) -> Definition:
        """Download a model's definition, or return `known` if that is still its version."""

        def read(responses: Iterator[pb.GetModelResponse]) -> Definition:
            header, graph = transfers.download_graph(quoted(name), responses)
            if known and known.version == header.version:
                return known
            return Definition(name, header.version, header.description, graphs.decode(graph))

        version = known.version if known else b""
        request = pb.GetModelRequest(name=check_model_name(name), known_version=version)
        return self._workspace.download(ModelsStub, "GetModel", request, read)

    def delete(self, name: str) -> None:
        request = pb.DeleteModelRequest(name=check_model_name(name))
        self._workspace.call(ModelsStub, "DeleteModel", request, waits=True)

    def export(self, name: str, path: Path, external_data: bool) -> None:
        data_path = path.parent / f"{path.name}.data"
        request = pb.ExportModelRequest(
            name=name, external_path=data_path.name, external_data=external_data
        )
        write = functools.partial(_write_export, path, data_path)
        self._workspace.download(ModelsStub, "ExportModel", request, write)

    def feed(self, arrays: Mapping[str, np.ndarray], label: str) -> None:
        header = pb.Blobs(
            names=[limits.check_name(name, "blob") for name in arrays],
            specs=map(wire.encode_spec, arrays.values()),
        )
        self._workspace.upload(ModelsStub, "FeedBlobs", header, label, list(arrays.values()))

    def fetch(self, names: Sequence[str], label: str) -> dict[str, np.ndarray]:
        def read(responses: Iterator[Any]) -> dict[str, np.ndarray]:
            header = transfers.header_of(responses)
            arrays = transfers.download(label, header.specs, header, responses)
            return dict(zip(header.names, arrays, strict=True))

        request = pb.FetchBlobsRequest(names=[limits.check_name(name, "blob") for name in names])
        return self._workspace.download(ModelsStub, "FetchBlobs", request, read)


def _write_export(path: Path, data_path: Path, responses: Iterator[Any]) -> None:
    """Write both files whole before renaming either, and rename the model's last."""
    header = transfers.header_of(responses)
    with contextlib.ExitStack() as renames, contextlib.ExitStack() as files:
        data = file = files.enter_context(renames.enter_context(replacing(path)).open("wb"))
        if header.external_bytes:
            data = files.enter_context(renames.enter_context(replacing(data_path)).open("wb"))
        chunks = (message.data for message in itertools.chain([header], responses))
        nbytes, written = header.file_bytes + header.external_bytes, 0
        for chunk in with_progress(f"receiving {path.name}", nbytes, chunks):
            boundary = max(0, header.file_bytes - written)
            written += file.write(chunk[:boundary]) + data.write(chunk[boundary:])
        if written != nbytes:
            raise ProtocolError(f"the server sent {written:,} bytes of {nbytes:,}")
