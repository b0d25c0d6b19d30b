"""The calls of the Models service, in terms of files, arrays and graphs."""

import contextlib
import itertools
import queue
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from outboard import graph as graphs
from outboard import limits, wire
from outboard.errors import Error, ProtocolError, quoted
from outboard.models.disk import replacing
from outboard.models.names import check_model_name
from outboard.models.onnx_file import OnnxFile
from outboard.transport import transfers
from outboard.transport.progress import progress_bar
from outboard.transport.remote import PROMPT_SECONDS, RemoteWorkspace, cancelled_after
from outboard.v1 import graph_pb2
from outboard.v1 import models_pb2 as pb
from outboard.v1.models_pb2_grpc import ModelsStub


class RemoteModels:
    def __init__(self, workspace: RemoteWorkspace) -> None:
        self._workspace = workspace

    def names(self) -> list[str]:
        with self._workspace.connection.stub(ModelsStub) as stub:
            request, metadata = pb.ListModelsRequest(), self._workspace.metadata
            return list(stub.ListModels(request, PROMPT_SECONDS, metadata).names)

    def load(self, name: str, file: OnnxFile, replace: bool) -> None:
        wanted: queue.SimpleQueue[tuple[int, Iterable[bytes]]] = queue.SimpleQueue()
        failures: list[Error] = []

        def requests() -> Iterator[pb.LoadModelRequest]:
            yield pb.LoadModelRequest(name=name, replace=replace, file_bytes=file.nbytes)
            try:
                yield from messages(file.path.name, file.nbytes, file.chunks())
                yield from messages(f"the weights of {file.path.name}", *wanted.get())
            except Error as error:  # gRPC would swallow it. The server refuses what ends early
                failures.append(error)

        def messages(label: str, nbytes: int, chunks: Iterable[bytes]) -> Iterator[Any]:
            for chunk in _with_progress(f"sending {label}", nbytes, chunks):
                yield pb.LoadModelRequest(data=chunk)

        try:
            with self._call("LoadModel", requests()) as responses:
                ranges = _header_of(responses).external
                wanted.put((sum(part.length for part in ranges), file.external_chunks(ranges)))
                next(responses, None)  # the status
        except Error as error:
            raise failures[0] if failures else error from None
        finally:
            wanted.put((0, []))  # or gRPC's thread would wait for ever

    def get(self, name: str) -> tuple[pb.ModelDescription, graphs.Graph]:
        with self._call("GetModel", pb.GetModelRequest(name=check_model_name(name))) as responses:
            header = _header_of(responses)
            as_bytes = graph_pb2.TensorSpec(dtype=graph_pb2.DTYPE_UINT8, shape=[header.graph_bytes])
            specs = [as_bytes, *header.constants]
            serialized, *constants = transfers.download(quoted(name), specs, header, responses)
            next(responses, None)
        return header.description, graphs.decode(
            graphs.EncodedGraph(serialized.tobytes(), constants)
        )

    def delete(self, name: str) -> None:
        request = pb.DeleteModelRequest(name=check_model_name(name))
        with self._workspace.connection.stub(ModelsStub) as stub:
            stub.DeleteModel(request, self._workspace.timeout, self._workspace.metadata)

    def export(self, name: str, path: Path, external_data: bool) -> None:
        data_path = path.parent / f"{path.name}.data"
        request = pb.ExportModelRequest(
            name=name, external_path=data_path.name, external_data=external_data
        )
        # Both files are whole before either is renamed, and the model's comes last.
        with contextlib.ExitStack() as renames, contextlib.ExitStack() as files:
            responses = files.enter_context(self._call("ExportModel", request))
            header = _header_of(responses)
            file = files.enter_context(renames.enter_context(replacing(path)).open("wb"))
            data = file
            if header.external_bytes:
                data = files.enter_context(renames.enter_context(replacing(data_path)).open("wb"))
            chunks = (message.data for message in itertools.chain([header], responses))
            nbytes, written = header.file_bytes + header.external_bytes, 0
            for chunk in _with_progress(f"receiving {path.name}", nbytes, chunks):
                boundary = max(0, header.file_bytes - written)
                written += file.write(chunk[:boundary]) + data.write(chunk[boundary:])
            if written != nbytes:
                raise ProtocolError(f"the server sent {written:,} bytes of {nbytes:,}")

    def feed(self, arrays: Mapping[str, np.ndarray], label: str) -> None:
        header = pb.Blobs(
            names=[limits.check_name(name, "blob") for name in arrays],
            specs=map(wire.encode_spec, arrays.values()),
        )
        chunks = transfers.upload(label, list(arrays.values()))
        requests = itertools.chain([header], (pb.Blobs(data=chunk) for chunk in chunks))
        with self._workspace.connection.stub(ModelsStub) as stub:
            timeout, metadata = self._workspace.timeout, self._workspace.metadata
            with cancelled_after(pending := stub.FeedBlobs.future(requests, timeout, metadata)):
                pending.result()

    def fetch(self, names: Sequence[str], label: str) -> dict[str, np.ndarray]:
        request = pb.FetchBlobsRequest(names=[limits.check_name(name, "blob") for name in names])
        with self._call("FetchBlobs", request) as responses:
            header = _header_of(responses)
            arrays = transfers.download(label, header.specs, header, responses)
            next(responses, None)
        return dict(zip(header.names, arrays, strict=True))

    @contextlib.contextmanager
    def _call(self, method: str, request: Any) -> Iterator[Iterator[Any]]:
        """A call that answers with a stream."""
        with self._workspace.connection.stub(ModelsStub) as stub:
            call = getattr(stub, method)(request, self._workspace.timeout, self._workspace.metadata)
            with cancelled_after(call):
                yield call


def _header_of(responses: Iterator[Any]) -> Any:
    if (header := next(responses, None)) is None:
        raise ProtocolError("the server answered with nothing")
    return header


def _with_progress(label: str, nbytes: int, chunks: Iterable[bytes]) -> Iterator[bytes]:
    with progress_bar(label, nbytes) as advance:
        for chunk in chunks:
            yield chunk
            advance(len(chunk))
