"""The calls that concern one workspace, in terms of arrays and graphs."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from outboard import limits, wire
from outboard.errors import Error, InvalidArgumentError, ProtocolError, quoted
from outboard.graph import EncodedGraph
from outboard.transport import transfers
from outboard.transport.connection import Connection
from outboard.transport.session import Held, Session
from outboard.transport.steps import Answer, StepStream
from outboard.v1 import service_pb2 as pb
from outboard.v1.service_pb2_grpc import OutboardStub

# For calls that never wait behind a run.
PROMPT_SECONDS = 30.0


def check_timeout(timeout: float | None) -> float | None:
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise InvalidArgumentError(f"a timeout must be a positive number or None, not {timeout!r}")
    return None if timeout == math.inf else timeout


class RemoteWorkspace:
    def __init__(self, connection: Connection, name: str, timeout: float | None) -> None:
        self.name = limits.check_workspace_name(name)
        self.timeout = timeout
        self.connection = connection
        self.metadata = connection.metadata(name)

    @functools.cached_property
    def session(self) -> Session:
        return Session(self.connection, self.metadata)

    def is_same(self, other: "RemoteWorkspace") -> bool:
        return (self.connection.address, self.name) == (other.connection.address, other.name)

    def open(self) -> None:
        with self.connection.stub() as stub:
            stub.OpenWorkspace(pb.OpenWorkspaceRequest(), PROMPT_SECONDS, self.metadata)

    def delete(self) -> None:
        with self.connection.stub() as stub:
            stub.DeleteWorkspace(pb.DeleteWorkspaceRequest(), PROMPT_SECONDS, self.metadata)

    def feed(self, name: str, array: np.ndarray) -> None:
        header = pb.FeedRequest(name=limits.check_name(name, "blob"), spec=wire.encode_spec(array))
        self.upload("Feed", header, quoted(name), [array])

    def fetch(self, name: str) -> np.ndarray:
        request = pb.FetchRequest(name=limits.check_name(name, "blob"))
        with self.connection.stub() as stub:
            responses = stub.Fetch(request, self.timeout, self.metadata)
            with cancelled_after(responses):
                header = next(responses, None)
                if header is None:
                    raise ProtocolError("the server answered a fetch with nothing")
                (array,) = transfers.download(quoted(name), [header.spec], header, responses)
                next(responses, None)  # the status
        return array

    def blobs(self, names: Sequence[str] = ()) -> dict[str, wire.TensorSpec]:
        """Of those that exist among `names`, or of all."""
        request = pb.ListBlobsRequest(names=[limits.check_name(name, "blob") for name in names])
        with self.connection.stub() as stub:
            pages = list(stub.ListBlobs(request, PROMPT_SECONDS, self.metadata))
        specs = {name: wire.decode_spec(spec) for p in pages for name, spec in p.blobs.items()}
        return dict(sorted(specs.items()))

    def delete_blob(self, name: str) -> None:
        request = pb.DeleteBlobRequest(name=limits.check_name(name, "blob"))
        with self.connection.stub() as stub:
            stub.DeleteBlob(request, self.timeout, self.metadata)

    def register(self, graph: EncodedGraph) -> str:
        return self._upload_graph("RegisterGraph", graph, []).handle

    def describe(
        self, graph: EncodedGraph, inputs: Sequence[wire.HasSpec]
    ) -> list[wire.TensorSpec]:
        outputs = self._upload_graph("DescribeGraph", graph, inputs).outputs
        return [wire.decode_spec(spec) for spec in outputs]

    def steps(self) -> contextlib.AbstractContextManager[StepStream]:
        return self.connection.steps(self.name)

    def run(self, handle: str, feeds: Sequence[np.ndarray], **fields: Any) -> Answer:
        """One step. `fields` are RunRequest.Step's."""
        with self.steps() as stream:
            stream.send(handle, feeds, **{"timeout": self.timeout} | fields)
            return stream.receive()

    def run_holding(
        self, handle: str, inputs: Sequence[np.ndarray | Held], outputs: int | None, **fields: Any
    ) -> Answer:
        """A step with held inputs. Given the number of its outputs, the server holds them too."""
        feeds, fields = split_held(inputs, fields)
        if outputs is None:
            return self.run(handle, feeds, **fields)
        held, holding = self.session.new_tensors(outputs)
        answer = self.run(handle, feeds, **fields, **holding)
        if isinstance(answer, Error):
            return answer
        for tensor, spec in zip(held, answer, strict=True):
            tensor.spec = spec
        return held

    def _upload_graph(self, call: str, graph: EncodedGraph, inputs: Sequence[wire.HasSpec]) -> Any:
        header = pb.GraphUpload(
            graph_bytes=len(graph.serialized),
            constants=map(wire.encode_spec, graph.constants),
            inputs=map(wire.encode_spec, inputs),
        )
        arrays = [np.frombuffer(graph.serialized, np.uint8), *graph.constants]
        return self.upload(call, header, "a graph", arrays)

    def upload(
        self,
        call: str,
        header: Any,
        label: str,
        arrays: Sequence[np.ndarray],
        service: type = OutboardStub,
    ) -> Any:
        """Make a call whose requests are `header` and the arrays' chunks."""

        def requests() -> Iterator[Any]:
            chunks = transfers.upload(label, arrays)
            header.data = next(chunks)
            yield header
            for chunk in chunks:
                yield type(header)(data=chunk)

        with self.connection.stub(service) as stub:
            pending = getattr(stub, call).future(requests(), self.timeout, self.metadata)
            with cancelled_after(pending):
                return pending.result()


def split_held(
    inputs: Sequence[np.ndarray | Held], fields: Mapping[str, Any]
) -> tuple[list[np.ndarray], dict[str, Any]]:
    """A step's feeds, and its fields with the held inputs among them."""
    held = {position: x.message for position, x in enumerate(inputs) if isinstance(x, Held)}
    return [x for x in inputs if not isinstance(x, Held)], {**fields, "held_inputs": held}


@contextlib.contextmanager
def cancelled_after(call: Any) -> Iterator[None]:
    """Ctrl-C must stop a transfer, not leave it running. A finished call ignores this."""
    try:
        yield
    finally:
        call.cancel()
