"""The calls of protos/outboard/v1/service.proto."""

import asyncio
import functools
import importlib.metadata
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

from outboard_kernels.program import Spec
from outboard_protocol import limits, wire
from outboard_protocol.framing import FETCH_RESPONSES, Frame
from outboard_protocol.v1 import service_pb2 as pb
from outboard_protocol.v1.service_pb2_grpc import add_OutboardServicer_to_server
from outboard_server.compiler.decoding import DECODING, decode_module
from outboard_server.compiler.graph.model import Module
from outboard_server.compiler.operators import all_operators
from outboard_server.execution.scheduling.callers import current_caller
from outboard_server.execution.scheduling.time_slices import TimeSlice
from outboard_server.service.base import Context, Service, rpc
from outboard_server.service.steps import StepStream
from outboard_server.service.transfers import header_of
from outboard_server.state.changes import Change
from outboard_server.state.workspace import Workspace

_Result = TypeVar("_Result")

_VERSION = importlib.metadata.version("outboard")
_BLOBS_PER_PAGE = 500  # with the longest names, still within one message


class Core(Service):
    full_name = "outboard.v1.Outboard"
    add_to_server = add_OutboardServicer_to_server

    @rpc
    async def GetServerInfo(self, request: object, context: Context) -> pb.ServerInfo:
        backend = self.runtime.devices.default.backend
        return pb.ServerInfo(
            protocol=wire.PROTOCOL,
            version=_VERSION,
            device=backend.name,
            device_description=backend.description,
            devices=[device.name for device in self.runtime.devices.all()],
        )

    @rpc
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

    @rpc
    async def Feed(
        self, requests: AsyncIterator[Frame[pb.FeedRequest]], context: Context
    ) -> pb.FeedResponse:
        if self.is_applied(context):  # There may be no room for its data a second time.
            return pb.FeedResponse()
        uploads = self.uploads(context)
        first = await header_of(requests)
        name = limits.check_name(first.header.name, "blob")
        (array,) = await uploads.tensors([first.header.spec], first, requests)
        await self.once(context, lambda workspace, receipt: workspace.feed(name, array, receipt))
        return pb.FeedResponse()

    @rpc
    async def Fetch(self, request: pb.FetchRequest, context: Context) -> None:
        name = limits.check_name(request.name, "blob")
        (array,) = await self.read(context, lambda workspace: workspace.fetch([name]))
        header = pb.FetchResponse(spec=wire.encode_spec(array))
        for message in FETCH_RESPONSES.write(header, [array]):
            await context.write(message)

    @rpc
    async def ListBlobs(self, request: pb.ListBlobsRequest, context: Context) -> None:
        specs = sorted((await self.peek(context, lambda found: found.specs(request.names))).items())
        for start in range(0, len(specs), _BLOBS_PER_PAGE):
            page = specs[start : start + _BLOBS_PER_PAGE]
            blobs = {name: wire.encode_spec(spec) for name, spec in page}
            await context.write(pb.ListBlobsResponse(blobs=blobs))

    @rpc
    async def DeleteBlob(
        self, request: pb.DeleteBlobRequest, context: Context
    ) -> pb.DeleteBlobResponse:
        def deleting(workspace: Workspace) -> Change:
            workspace.blob(limits.check_name(request.name, "blob"))
            return Change(blobs={request.name: None})

        await self.change(context, deleting)
        return pb.DeleteBlobResponse()

    @rpc
    async def RegisterGraph(
        self, requests: AsyncIterator[pb.GraphUpload], context: Context
    ) -> pb.RegisterGraphResponse:
        arrays = await self.uploads(context, "read").graph(await header_of(requests), requests)

        def decode(workspace: Workspace, time_slice: TimeSlice) -> Module:
            with current_caller.get().metering(DECODING, time_slice.yield_point) as meter:
                return decode_module(arrays[0].data, arrays[1:], meter)

        module = await self._in_time_slice(context, decode)
        current_caller.get().release_all()  # the upload's charge gives way to the graph's
        await self.peek(
            context, lambda workspace: self.runtime.executor.register(workspace, module)
        )
        return pb.RegisterGraphResponse(handle=module.handle)

    @rpc
    async def DescribeGraph(
        self, requests: AsyncIterator[pb.GraphUpload], context: Context
    ) -> pb.DescribeGraphResponse:
        uploads = self.uploads(context, "read")
        header = await header_of(requests)
        feeds = [Spec(*wire.decode_spec(spec)) for spec in header.inputs]
        arrays = await uploads.graph(header, requests)

        def describe(workspace: Workspace, time_slice: TimeSlice) -> list[Spec]:
            with current_caller.get().metering(DECODING, time_slice.yield_point) as meter:
                module = decode_module(arrays[0].data, arrays[1:], meter)
                return self.runtime.executor.describe(workspace, module, feeds, time_slice)

        specs = await self._in_time_slice(context, describe)
        return pb.DescribeGraphResponse(outputs=map(wire.encode_spec, specs))

    @rpc
    async def Run(self, requests: AsyncIterator[Frame[pb.RunRequest]], context: Context) -> None:
        await StepStream(
            self.runtime, self.authenticator, self.principal(context), context.write
        ).serve(requests)

    @rpc
    async def Hold(self, requests: AsyncIterator[pb.HoldRequest], context: Context) -> None:
        principal = self.principal(context)
        sessions, user = principal.workspace("read").sessions, principal.account.user
        name = limits.check_name((await header_of(requests)).session, "session")
        session = sessions.attach(user, name)
        end = functools.partial(sessions.end, user, name, session.attachments)
        try:
            await context.write(pb.HoldResponse())
            async for request in requests:
                self.principal(context).workspace("read")
                session.release(request.released)
                if request.end:
                    return end()
        finally:
            asyncio.get_running_loop().call_later(wire.SESSION_GRACE_SECONDS, end)

    async def _in_time_slice(
        self, context: Context, work: Callable[[Workspace, TimeSlice], _Result]
    ) -> _Result:
        """Python keeps other threads waiting, so even work on the host takes its turn."""

        def in_time_slice(workspace: Workspace) -> _Result:
            with self.runtime.executor.time_slice(workspace) as time_slice:
                return work(workspace, time_slice)

        return await self.using(
            context,
            "read",
            lambda workspace: self.workers.in_share(lambda: in_time_slice(workspace)),
        )
