"""The calls that concern one workspace, in terms of arrays and graphs."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import MethodOptions

from outboard._src.transport import interruptions, outcomes, transfers
from outboard._src.transport.changes import PendingChange
from outboard._src.transport.connection import Connection, Metadata
from outboard._src.transport.session import Held, Session
from outboard._src.transport.steps import Answer, StepStream
from outboard._src.transport.transfers import FramedStub
from outboard_protocol import framing, limits, wire
from outboard_protocol.errors import (
    CancelledError,
    DeadlineError,
    Error,
    InvalidArgumentError,
    ResultLostError,
    TensorNotFoundError,
    WorkspaceNotFoundError,
    quoted,
)
from outboard_protocol.graph import EncodedGraph
from outboard_protocol.v1 import service_pb2 as pb
from outboard_protocol.v1 import workspaces_pb2
from outboard_protocol.v1.service_pb2_grpc import OutboardStub
from outboard_protocol.v1.workspaces_pb2_grpc import WorkspacesStub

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
        self._private_to = ""  # the id of the client with which the server deletes it

    @property
    def metadata(self) -> Metadata:
        return self.connection.metadata(self.name)

    @functools.cached_property
    def session(self) -> Session:
        return Session(self.connection, self.name)

    @property
    def is_private_to_this_client(self) -> bool:
        """A forked child is another client than its parent, and so is one that has left at exit."""
        return self._private_to == self.connection.lanes.client

    def is_same(self, other: "RemoteWorkspace") -> bool:
        return (self.connection.address, self.name) == (other.connection.address, other.name)

    def call(
        self,
        service: type,
        method: str,
        request: Any,
        *,
        waits: bool = False,
        gone: type[Error] | None = None,
    ) -> Any:
        """A unary call. `waits` if it may queue behind a run.

        For a deletion that leaves no receipt, `gone` is the error by which a second attempt finds
        that the first got through.
        """
        timeout = self.timeout if waits else PROMPT_SECONDS
        return self._complete(service, method, lambda: request, timeout, gone)

    def upload(
        self,
        method: str,
        header: Any,
        label: str,
        arrays: Sequence[np.ndarray],
        service: type = OutboardStub,
    ) -> Any:
        """A call whose requests are `header` and the arrays' chunks."""

        def requests() -> Iterator[Any]:
            chunks = transfers.upload(label, arrays, wire.chunks(arrays))
            first = type(header)(data=next(chunks))
            first.MergeFrom(header)
            yield first
            for chunk in chunks:
                yield type(header)(data=chunk)

        return self._complete(service, method, requests, self.timeout)

    def download(
        self, service: type, method: str, request: Any, read: Callable[[Iterator[Any]], _Result]
    ) -> _Result:
        """A call that changes nothing and answers with a stream, which `read` takes."""

        def attempt() -> _Result:
            with self.connection.stub(service) as stub:
                with interruptions.deferred():
                    responses = getattr(stub, method)(request, self.timeout, self.metadata)
                with cancelled_after(responses):
                    result = read(responses)
                    next(responses, None)  # the status
                    return result

        return self.connection.retrying(attempt)

    def change(
        self, attempt: Callable[[Metadata], _Result], lost_result: Callable[[], _Result]
    ) -> _Result:
        """Make a changing call, once however often `attempt` has to send it with that metadata.

        If the call takes effect but is cut short, as by its deadline, `lost_result` answers for it.
        """

        def identified_attempt() -> _Result:
            self.connection.presence.attend()
            return attempt((*self.metadata, (wire.CALL_KEY, call_id)))

        with outcomes.Reporting(), PendingChange(self.connection) as change:
            call_id = f"{change.lane.name}.{change.lane.next_number()}"
            try:
                result = self.connection.retrying(identified_attempt)
            except (CancelledError, DeadlineError):
                if not change.took_effect():
                    raise
                result = lost_result()
            outcomes.note_effect()
            return result

    def make_private(self) -> None:
        """From now on, `open` makes a workspace that the server deletes when this client goes."""
        self._private_to = self.connection.lanes.client

    def open(self, device: str = "") -> str:
        """Gives the device that the workspace lives on."""
        if self._private_to:
            self.connection.presence.keep(self.name)
        request = workspaces_pb2.OpenWorkspaceRequest(device=device, private_to=self._private_to)
        return self.call(WorkspacesStub, "OpenWorkspace", request, waits=True).device

    def delete(self) -> None:
        request, gone = workspaces_pb2.DeleteWorkspaceRequest(), WorkspaceNotFoundError
        self.call(WorkspacesStub, "DeleteWorkspace", request, waits=True, gone=gone)
        self.connection.presence.private_workspaces.discard(self.name)

    def feed(self, name: str, array: np.ndarray) -> None:
        header = pb.FeedRequest(name=limits.check_name(name, "blob"), spec=wire.encode_spec(array))

        def requests() -> Iterator[bytes]:
            messages = framing.FEED_REQUESTS.write(header, [array])
            return transfers.upload(quoted(name), [array], messages)

        self._complete(FramedStub, "Feed", requests, self.timeout)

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

        runs = 1 + fields.get("repeats", 0)
        with outcomes.Reporting(), PendingChange(self.connection, runs) as change:
            number = change.lane.next_number()
            call = {"lane": change.lane.name, "number": number, "acknowledged": number}
            step = {"handle": handle, "call": call, "timeout": self.timeout, **fields}
            answer = self.connection.retrying(attempt)
            # The runs before a failure stay, and so does a step whose second copy `close` refused.
            if isinstance(answer, Error) and (runs > 1 or self.connection.is_closing):
                change.report(answer)
            return answer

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
        gone: type[Error] | None = None,
    ) -> Any:
        """Make a call that has one response."""
        response_type, is_changing = _described(service, method)
        attempts = 0

        def attempt(metadata: Metadata) -> Any:
            nonlocal attempts
            attempts += 1
            done_before = [gone] if gone and attempts > 1 else []
            with contextlib.suppress(*done_before), self.connection.stub(service) as stub:
                with interruptions.deferred():
                    pending = getattr(stub, method).future(request(), timeout, metadata)
                with cancelled_after(pending):
                    response = pending.result()
                self.note_mark(pending)
                return response
            return response_type()

        def lost_result() -> Any:
            return raise_result_lost() if response_type.DESCRIPTOR.fields else response_type()

        if is_changing:
            return self.change(attempt, lost_result)
        return self.connection.retrying(lambda: attempt(self.metadata))

    def note_mark(self, finished_call: Any) -> None:
        trailers = dict(finished_call.trailing_metadata() or ())
        self.connection.marks.note(self.name, trailers.get(wire.SEEN_KEY, ""))


@functools.cache
def _described(stub: type, method: str) -> tuple[Any, bool]:
    """The class of a method's response, and whether the method may change a workspace."""
    service = "Outboard" if stub is FramedStub else stub.__name__.removesuffix("Stub")
    described = descriptor_pool.Default().FindMethodByName(f"outboard.v1.{service}.{method}")
    only_reads = described.GetOptions().idempotency_level == MethodOptions.NO_SIDE_EFFECTS
    is_changing = not only_reads and method != "RegisterGraph"  # which only fills a cache
    return message_factory.GetMessageClass(described.output_type), is_changing


def raise_result_lost() -> NoReturn:
    raise ResultLostError(
        "the call took effect, but it ran out of time or was cancelled before its result arrived"
    ) from None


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
    except BaseException as error:
        interruptions.release_leaked_lock(error)
        raise
    finally:
        call.cancel()
