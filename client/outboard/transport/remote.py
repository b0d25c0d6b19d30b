"""The calls that concern one workspace, in terms of arrays and graphs."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from outboard import framing, limits, wire
from outboard.errors import (
    Error,
    InvalidArgumentError,
    TensorNotFoundError,
    WorkspaceNotFoundError,
    quoted,
)
from outboard.graph import EncodedGraph
from outboard.transport import transfers
from outboard.transport.connection import Connection, Metadata
from outboard.transport.session import Held, Session
from outboard.transport.steps import Answer, StepStream
from outboard.transport.transfers import FramedStub
from outboard.v1 import service_pb2 as pb
from outboard.v1 import workspaces_pb2
from outboard.v1.service_pb2_grpc import OutboardStub
from outboard.v1.workspaces_pb2_grpc import WorkspacesStub

_Result = TypeVar("_Result")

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

    @property
    def metadata(self) -> Metadata:
        return self.connection.metadata(self.name)

    @functools.cached_property
    def session(self) -> Session:
        return Session(self.connection, self.name)

    def is_same(self, other: "RemoteWorkspace") -> bool:
        return (self.connection.address, self.name) == (other.connection.address, other.name)

    def call(
        self, service: type, method: str, request: Any, *, waits: bool = False, retry: bool = True
    ) -> Any:
        """A unary call. `waits` if it may queue behind a run; `retry` if it is safe to repeat."""
        timeout = self.timeout if waits else PROMPT_SECONDS
        return self._complete(service, method, lambda: request, timeout, retry)

    def upload(
        self,
        method: str,
        header: Any,
        label: str,
        arrays: Sequence[np.ndarray],
        service: type = OutboardStub,
        retry: bool = True,
    ) -> Any:
        """A call whose requests are `header` and the arrays' chunks."""

        def requests() -> Iterator[Any]:
            chunks = transfers.upload(label, arrays, wire.chunks(arrays))
            first = type(header)(data=next(chunks))
            first.MergeFrom(header)
            yield first
            for chunk in chunks:
                yield type(header)(data=chunk)

        return self._complete(service, method, requests, self.timeout, retry)

    def download(
        self, service: type, method: str, request: Any, read: Callable[[Iterator[Any]], _Result]
    ) -> _Result:
        """A call that changes nothing and answers with a stream, which `read` takes."""

        def attempt() -> _Result:
            with self.connection.stub(service) as stub:
                responses = getattr(stub, method)(request, self.timeout, self.metadata)
                with cancelled_after(responses):
                    result = read(responses)
                    next(responses, None)  # the status
                    return result

        return self.connection.retrying(attempt)

    def open(self, device: str = "") -> str:
        """Gives the device that the workspace lives on."""
        request = workspaces_pb2.OpenWorkspaceRequest(device=device)
        return self.call(WorkspacesStub, "OpenWorkspace", request, waits=True).device

    def delete(self) -> None:
        attempts = itertools.count()

        def attempt() -> None:
            is_again = next(attempts)  # then the first may have got through
            with contextlib.suppress(*[WorkspaceNotFoundError] * bool(is_again)):
                request = workspaces_pb2.DeleteWorkspaceRequest()
                self.call(WorkspacesStub, "DeleteWorkspace", request, waits=True, retry=False)

        self.connection.retrying(attempt)

    def feed(self, name: str, array: np.ndarray) -> None:
        header = pb.FeedRequest(name=limits.check_name(name, "blob"), spec=wire.encode_spec(array))

        def requests() -> Iterator[bytes]:
            messages = framing.FEED_REQUESTS.write(header, [array])
            return transfers.upload(quoted(name), [array], messages)

        self._complete(FramedStub, "Feed", requests, self.timeout, retry=True)

    def fetch(self, name: str) -> np.ndarray:
        def read(responses: Iterator[framing.Frame[pb.FetchResponse]]) -> np.ndarray:
            first = transfers.header_of(responses)
            return transfers.download(quoted(name), [first.header.spec], first, responses)[0]

        request = pb.FetchRequest(name=limits.check_name(name, "blob"))
        return self.download(FramedStub, "Fetch", request, read)

    def blobs(self, names: Sequence[str] = ()) -> dict[str, wire.TensorSpec]:
        """Of those that exist among `names`, or of all."""
        request = pb.ListBlobsRequest(names=[limits.check_name(name, "blob") for name in names])
        pages: list[pb.ListBlobsResponse] = self.download(OutboardStub, "ListBlobs", request, list)
        specs = {name: wire.decode_spec(spec) for p in pages for name, spec in p.blobs.items()}
        return dict(sorted(specs.items()))

    def delete_blob(self, name: str) -> None:
        request = pb.DeleteBlobRequest(name=limits.check_name(name, "blob"))
        self.call(OutboardStub, "DeleteBlob", request, waits=True)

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

        def attempt() -> Answer:
            with self.steps() as stream:
                return stream.exchange(step, feeds)

        with self.connection.lanes.borrowed() as lane:
            number = lane.next_number()
            call = {"lane": lane.name, "number": number, "acknowledged": number}
            step = {"handle": handle, "call": call, "timeout": self.timeout, **fields}
            return self.connection.retrying(attempt)

    def run_holding(
        self, handle: str, inputs: Sequence[np.ndarray | Held], outputs: int | None, **fields: Any
    ) -> Answer:
        """A step with held inputs. Given the number of its outputs, the server holds them too."""
        feeds, step = split_held(inputs, fields)
        if outputs is None:
            return self.run(handle, feeds, **step)
        held, holding = self.session.new_tensors(outputs)
        answer = self.run(handle, feeds, **step, **holding)
        if isinstance(answer, TensorNotFoundError):  # perhaps only the session, with its workspace
            self.session.reopen()
            answer = self.run(handle, feeds, **step, **holding)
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

    def _complete(
        self,
        service: type,
        method: str,
        request: Callable[[], Any],
        timeout: float | None,
        retry: bool,
    ) -> Any:
        """Make a call that has one response. Its id lets the server apply it only once."""

        def attempt() -> Any:
            with self.connection.stub(service) as stub:
                metadata = (*self.metadata, (wire.CALL_KEY, call_id))
                pending = getattr(stub, method).future(request(), timeout, metadata)
                with cancelled_after(pending):
                    response = pending.result()
                self.note_mark(pending)
                return response

        with self.connection.lanes.borrowed() as lane:
            call_id = f"{lane.name}.{lane.next_number()}"
            return self.connection.retrying(attempt) if retry else attempt()

    def note_mark(self, finished_call: Any) -> None:
        trailers = dict(finished_call.trailing_metadata() or ())
        self.connection.marks.note(self.name, trailers.get(wire.SEEN_KEY, ""))


def split_held(
    inputs: Sequence[np.ndarray | Held], fields: Mapping[str, Any]
) -> tuple[list[np.ndarray], Mapping[str, Any]]:
    """A step's feeds, and its fields with the held inputs among them."""
    feeds = [x for x in inputs if not isinstance(x, Held)]
    if len(feeds) == len(inputs):
        return feeds, fields
    held = {position: x.message for position, x in enumerate(inputs) if isinstance(x, Held)}
    return feeds, {**fields, "held_inputs": held}


@contextlib.contextmanager
def cancelled_after(call: Any) -> Iterator[None]:
    """Ctrl-C must stop a transfer, not leave it running. A finished call ignores this."""
    try:
        yield
    finally:
        call.cancel()
