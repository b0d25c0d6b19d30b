"""The calls that concern one workspace, in terms of arrays and graphs."""

import contextlib
import functools
import itertools
import math
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from google.protobuf import message_factory
from google.protobuf.descriptor_pb2 import MethodOptions
from google.protobuf.message import Message

from outboard._src.transport import interruptions, outcomes, transfers
from outboard._src.transport.channel import PROMPT_SECONDS, Metadata, descriptor_of
from outboard._src.transport.connection import Connection
from outboard._src.transport.session import Session
from outboard._src.transport.transfers import FramedStub
from outboard._src.transport.watchers import watchers
from outboard_protocol import framing, limits, wire
from outboard_protocol.errors import (
    CancelledError,
    DeadlineError,
    Error,
    InvalidArgumentError,
    ResultLostError,
    WorkspaceNotFoundError,
    quoted,
)
from outboard_protocol.graph import EncodedGraph
from outboard_protocol.v1 import service_pb2 as pb
from outboard_protocol.v1 import workspaces_pb2
from outboard_protocol.v1.service_pb2_grpc import OutboardStub
from outboard_protocol.v1.workspaces_pb2_grpc import WorkspacesStub

# One message, or a function that makes a stream of them for each attempt.
Request = Message | Callable[[], Iterator[Any]]

_Result = TypeVar("_Result")


def check_timeout(timeout: float | None) -> float | None:
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise InvalidArgumentError(f"a timeout must be a positive number or None, not {timeout!r}")
    return None if timeout == math.inf else timeout


class RemoteWorkspace:
    def __init__(self, connection: Connection, name: str, timeout: float | None) -> None:
        self.name = limits.check_workspace_name(name)
        self.timeout = timeout
        self.connection = connection
        self.handles: OrderedDict[Hashable, str] = OrderedDict()  # by the key of a RemoteGraph
        self._channel = connection.channel
        self._private_to = ""  # the id of the client with which the server deletes the workspace

    @property
    def metadata(self) -> Metadata:
        return self._channel.metadata(self.name)

    @functools.cached_property
    def session(self) -> Session:
        return self.connection.new_session(self.name)

    @property
    def is_private_to_this_client(self) -> bool:
        """Whether this client's id owns it. A forked child, or an exiting client, has a new id."""
        return self._private_to == self.connection.changes.client_id

    @property
    def path(self) -> str:
        """Its name as "owner/name", which means the same to all users."""
        return self.name if "/" in self.name else f"{self.connection.user}/{self.name}"

    def is_same(self, other: "RemoteWorkspace") -> bool:
        if self.connection is other.connection and self.name == other.name:
            return True
        return self.connection.address == other.connection.address and self.path == other.path

    def make_private(self) -> None:
        """From now on, `open` makes a workspace that the server deletes when this client goes."""
        self._private_to = self.connection.changes.client_id

    def open(self, device: str = "") -> None:
        if self._private_to:
            self.connection.presence.keep(self.name)
        request = workspaces_pb2.OpenWorkspaceRequest(device=device, private_to=self._private_to)
        opened = self.call(WorkspacesStub, "OpenWorkspace", request, waits=True)
        if opened.missing_device and opened.device == "cpu":
            warnings.warn(
                f"the workspace {quoted(self.name)} was put on {quoted(opened.missing_device)}, "
                "but the server has no GPU now, and so runs it on the CPU",
                RuntimeWarning,
                stacklevel=3,
            )

    def delete(self) -> None:
        request, gone = workspaces_pb2.DeleteWorkspaceRequest(), WorkspaceNotFoundError
        self.call(WorkspacesStub, "DeleteWorkspace", request, waits=True, gone=gone)
        self._channel.private_workspaces.discard(self.name)

    def feed(self, name: str, array: np.ndarray) -> None:
        header = pb.FeedRequest(name=limits.check_name(name, "blob"), spec=wire.encode_spec(array))

        def requests() -> Iterator[bytes]:
            messages = framing.FEED_REQUESTS.write(header, [array])
            return transfers.upload(quoted(name), [array], messages)

        self.call(FramedStub, "Feed", requests, waits=True)

    def fetch(self, name: str) -> np.ndarray:
        def read(responses: Iterator[framing.Frame[pb.FetchResponse]]) -> np.ndarray:
            first = transfers.header_of(responses)
            return transfers.download(quoted(name), [first.header.spec], first, responses)[0]

        request = pb.FetchRequest(name=limits.check_name(name, "blob"))
        return self.download(FramedStub, "Fetch", request, read)

    def blobs(self, names: Sequence[str] = ()) -> dict[str, wire.TensorSpec]:
        """Return the specs of those of the named blobs that exist, or by default of all."""
        request = pb.ListBlobsRequest(names=[limits.check_name(name, "blob") for name in names])
        pages: list[pb.ListBlobsResponse] = self.download(OutboardStub, "ListBlobs", request, list)
        specs = {name: wire.decode_spec(spec) for p in pages for name, spec in p.blobs.items()}
        return dict(sorted(specs.items()))

    def delete_blob(self, name: str) -> None:
        request = pb.DeleteBlobRequest(name=limits.check_name(name, "blob"))
        self.call(OutboardStub, "DeleteBlob", request, waits=True)

    def register(self, graph: EncodedGraph) -> str:
        return self.upload_graph(OutboardStub, "RegisterGraph", pb.GraphUpload(), graph).handle

    def describe(
        self, graph: EncodedGraph, inputs: Sequence[wire.HasSpec]
    ) -> list[wire.TensorSpec]:
        header = pb.GraphUpload(inputs=map(wire.encode_spec, inputs))
        outputs = self.upload_graph(OutboardStub, "DescribeGraph", header, graph).outputs
        return [wire.decode_spec(spec) for spec in outputs]

    def announce_call(self) -> None:
        for watcher in watchers:
            watcher.before_call(self)

    # The kinds of call. All of them go through `send`.

    def call(
        self,
        service: type,
        method: str,
        request: Request,
        *,
        waits: bool = False,
        gone: type[Error] | None = None,
    ) -> Any:
        """Make a call that has one response. `waits` says that it may queue behind a run.

        For a deletion that leaves no receipt, `gone` is the error by which a second attempt finds
        that the first got through.
        """
        output_type = descriptor_of(service, method).output_type
        empty_response = message_factory.GetMessageClass(output_type)
        attempts = itertools.count()

        def attempt(metadata: Metadata) -> Any:
            done_before = [gone] if next(attempts) and gone else []
            with (
                contextlib.suppress(*done_before),
                self.attempting(service, method, request, metadata, waits) as call,
            ):
                return call.result()
            return empty_response()

        return self.send(service, method, attempt, None if output_type.fields else empty_response)

    def upload(
        self, service: type, method: str, header: Any, label: str, arrays: Sequence[np.ndarray]
    ) -> Any:
        """Make a call whose requests are `header` and the arrays' chunks."""

        def requests() -> Iterator[Any]:
            chunks = transfers.upload(label, arrays, wire.chunks(arrays))
            first = type(header)(data=next(chunks))
            first.MergeFrom(header)
            yield first
            for chunk in chunks:
                yield type(header)(data=chunk)

        return self.call(service, method, requests, waits=True)

    def upload_graph(self, service: type, method: str, header: Any, graph: EncodedGraph) -> Any:
        """Upload a graph. This fills in the header's fields for it."""
        header.graph_bytes = len(graph.serialized)
        header.constants.extend(map(wire.encode_spec, graph.constants))
        arrays = [np.frombuffer(graph.serialized, np.uint8), *graph.constants]
        return self.upload(service, method, header, "a graph", arrays)

    def download(
        self, service: type, method: str, request: Request, read: Callable[[Iterator[Any]], _Result]
    ) -> _Result:
        """Make a call that has a stream of responses, and return what `read` makes of them."""

        def attempt(metadata: Metadata) -> _Result:
            with self.attempting(service, method, request, metadata) as responses:
                return read(responses)

        return self.send(service, method, attempt)

    @contextlib.contextmanager
    def attempting(
        self, service: type, method: str, request: Request, metadata: Metadata, waits: bool = True
    ) -> Iterator[Any]:
        """Start one gRPC call, and yield the future of its response, or its stream of responses."""
        is_stream = descriptor_of(service, method).server_streaming
        timeout = self.timeout if waits else PROMPT_SECONDS
        with self._channel.stub(service) as stub:
            start = getattr(stub, method) if is_stream else getattr(stub, method).future
            with interruptions.deferred():
                call = start(request() if callable(request) else request, timeout, metadata)
            try:
                yield call
                if not is_stream or next(call, None) is None:  # This raises a late failure.
                    trailers = dict(call.trailing_metadata() or ())
                    self._channel.revisions.note(self.name, trailers.get(wire.SEEN_KEY, ""))
            except BaseException as error:
                interruptions.release_leaked_lock(error)
                raise
            finally:
                call.cancel()  # Ctrl-C must stop a transfer. A finished call ignores this.

    @outcomes.reporting
    def send(
        self,
        service: type,
        method: str,
        attempt: Callable[[Metadata], _Result],
        lost_result: Callable[[], _Result] | None = None,
    ) -> _Result:
        """Call `attempt` with a call's metadata, and again whenever the connection is lost.

        Unless its proto says that it has no side effects, the call gets an id, by which the server
        applies it once. If it takes effect but is cut short, as by its deadline, `lost_result`
        answers for it.
        """
        self.announce_call()
        level = descriptor_of(service, method).GetOptions().idempotency_level
        if level == MethodOptions.NO_SIDE_EFFECTS:
            return self._channel.retrying(lambda: attempt(self.metadata))

        def numbered_attempt() -> _Result:
            self.connection.presence.attend()
            return attempt((*self.metadata, (wire.CALL_KEY, f"{call.lane}.{call.number}")))

        with outcomes.PendingChange(self.connection.changes) as change:
            call = change.sequence.next_call()
            try:
                result = self._channel.retrying(numbered_attempt)
            except (CancelledError, DeadlineError):
                if not change.took_effect():
                    raise
                if lost_result is None:
                    raise ResultLostError(
                        "the call took effect, but it ran out of time or was cancelled before its "
                        "result arrived"
                    ) from None
                result = lost_result()
            outcomes.note_effect()
            return result
