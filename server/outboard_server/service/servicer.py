"""The calls of protos/outboard/v1/service.proto."""

import functools
import hmac
import importlib.metadata
import urllib.parse
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc

from outboard import limits, wire
from outboard.errors import (
    AuthenticationError,
    InvalidArgumentError,
    ProtocolError,
    quoted,
)
from outboard.v1 import graph_pb2
from outboard.v1 import service_pb2 as pb
from outboard_kernels.program import Spec
from outboard_server.graph.decoding import decode_function
from outboard_server.graph.model import Function
from outboard_server.operators import all_operators
from outboard_server.runtime.interrupt import Interrupt
from outboard_server.runtime.workspace import Workspace, Workspaces
from outboard_server.service.failures import reported_to
from outboard_server.service.steps import StepStream
from outboard_server.service.transfers import header_of, receive
from outboard_server.service.workers import Workers

Context = grpc.aio.ServicerContext
Handler = Callable[["Servicer", Any, Context], Awaitable[Any]]

_BLOBS_PER_PAGE = 500  # with the longest names, still within one message


def _rpc(handler: Handler) -> Handler:
    """What every call does: admit the caller first, and report errors by our catalogue."""

    @functools.wraps(handler)
    async def guarded(self: "Servicer", request: Any, context: Context) -> Any:
        async with reported_to(context):
            self.admit(dict(context.invocation_metadata()))
            return await handler(self, request, context)

    return guarded


class Servicer:
    def __init__(self, workspaces: Workspaces, token: str | None) -> None:
        self._workspaces = workspaces
        self._token = token
        self._workers = Workers()

    def admit(self, metadata: dict[str, str]) -> None:
        protocol = metadata.get(wire.PROTOCOL_KEY, str(wire.PROTOCOL))
        if protocol != str(wire.PROTOCOL):
            raise ProtocolError(
                f"the client speaks protocol {quoted(protocol)} and the server {wire.PROTOCOL}; "
                "install the same release of Outboard on both"
            )
        offered = metadata.get("authorization", "").encode()
        if self._token and not hmac.compare_digest(offered, f"Bearer {self._token}".encode()):
            raise AuthenticationError("this server is private, and the token is missing or wrong")

    @_rpc
    async def GetServerInfo(self, request: object, context: Context) -> pb.ServerInfo:
        backend = self._workspaces.device.backend
        return pb.ServerInfo(
            protocol=wire.PROTOCOL,
            version=importlib.metadata.version("outboard"),
            device=backend.name,
            device_description=backend.description,
        )

    @_rpc
    async def ListOperators(self, request: object, context: Context) -> pb.ListOperatorsResponse:
        response = pb.ListOperatorsResponse()
        for operator in all_operators():
            response.operators.add(
                domain=operator.domain,
                name=operator.name,
                signature=operator.signature,
                documentation=operator.documentation,
            )
        return response

    @_rpc
    async def OpenWorkspace(self, request: object, context: Context) -> pb.OpenWorkspaceResponse:
        self._workspaces.open(_workspace_name(context))
        return pb.OpenWorkspaceResponse()

    @_rpc
    async def ListWorkspaces(self, request: object, context: Context) -> pb.ListWorkspacesResponse:
        return pb.ListWorkspacesResponse(names=self._workspaces.names())

    @_rpc
    async def DeleteWorkspace(
        self, request: object, context: Context
    ) -> pb.DeleteWorkspaceResponse:
        self._workspaces.delete(_workspace_name(context))
        return pb.DeleteWorkspaceResponse()

    @_rpc
    async def Feed(
        self, requests: AsyncIterator[pb.FeedRequest], context: Context
    ) -> pb.FeedResponse:
        workspace = self._workspace(context)
        header = await header_of(requests)
        name = limits.check_name(header.name, "blob")
        (array,) = await receive([header.spec], header, requests)
        await self._workers.in_order(workspace, lambda: workspace.feed(name, array))
        return pb.FeedResponse()

    @_rpc
    async def Fetch(self, request: pb.FetchRequest, context: Context) -> None:
        workspace = self._workspace(context)
        name = limits.check_name(request.name, "blob")
        array = await self._workers.in_order(workspace, lambda: workspace.fetch(name))
        chunks = wire.chunks([array])
        await context.write(pb.FetchResponse(spec=wire.encode_spec(array), data=next(chunks)))
        for chunk in chunks:
            await context.write(pb.FetchResponse(data=chunk))

    @_rpc
    async def ListBlobs(self, request: object, context: Context) -> None:
        specs = sorted(self._workspace(context).specs().items())
        for start in range(0, len(specs), _BLOBS_PER_PAGE):
            page = specs[start : start + _BLOBS_PER_PAGE]
            blobs = {name: wire.encode_spec(spec) for name, spec in page}
            await context.write(pb.ListBlobsResponse(blobs=blobs))

    @_rpc
    async def DeleteBlob(
        self, request: pb.DeleteBlobRequest, context: Context
    ) -> pb.DeleteBlobResponse:
        workspace = self._workspace(context)
        name = limits.check_name(request.name, "blob")
        await self._workers.in_order(workspace, lambda: workspace.delete(name))
        return pb.DeleteBlobResponse()

    @_rpc
    async def RegisterGraph(
        self, requests: AsyncIterator[pb.GraphUpload], context: Context
    ) -> pb.RegisterGraphResponse:
        workspace = self._workspace(context)
        function = await self._receive_function(await header_of(requests), requests)
        workspace.register(function)
        return pb.RegisterGraphResponse(handle=function.handle)

    @_rpc
    async def DescribeGraph(
        self, requests: AsyncIterator[pb.GraphUpload], context: Context
    ) -> pb.DescribeGraphResponse:
        workspace = self._workspace(context)
        header = await header_of(requests)
        feeds = [Spec(*wire.decode_spec(spec)) for spec in header.inputs]
        function = await self._receive_function(header, requests)
        interrupt = Interrupt()
        try:
            specs = await self._workers.start(
                lambda: workspace.describe(function, feeds, interrupt)
            )
        finally:
            interrupt.cancel()
        return pb.DescribeGraphResponse(outputs=map(wire.encode_spec, specs))

    @_rpc
    async def Run(self, requests: AsyncIterator[pb.RunRequest], context: Context) -> None:
        name = _workspace_name(context)
        stream = StepStream(lambda: self._workspaces.find(name), self._workers, context.write)
        await stream.serve(requests)

    def _workspace(self, context: Context) -> Workspace:
        return self._workspaces.find(_workspace_name(context))

    async def _receive_function(
        self, header: pb.GraphUpload, rest: AsyncIterator[pb.GraphUpload]
    ) -> Function:
        limits.check_graph_size(header.graph_bytes)
        as_bytes = graph_pb2.TensorSpec(dtype=graph_pb2.DTYPE_UINT8, shape=[header.graph_bytes])
        serialized, *constants = await receive([as_bytes, *header.constants], header, rest)
        return await self._workers.start(lambda: decode_function(serialized.tobytes(), constants))


def _workspace_name(context: Context) -> str:
    encoded = dict(context.invocation_metadata()).get(wire.WORKSPACE_KEY)
    if encoded is None:
        raise InvalidArgumentError(f"the call's metadata must name its {wire.WORKSPACE_KEY}")
    return limits.check_workspace_name(urllib.parse.unquote(encoded))
