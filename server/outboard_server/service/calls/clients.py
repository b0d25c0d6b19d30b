"""The calls of protos/outboard/v1/clients.proto."""

import contextlib
import time
from collections.abc import AsyncIterator

from outboard_protocol import limits, wire
from outboard_protocol.errors import Error
from outboard_protocol.v1 import clients_pb2 as pb
from outboard_protocol.v1.clients_pb2_grpc import add_ClientsServicer_to_server
from outboard_server.service import departures
from outboard_server.service.admission import Authenticator
from outboard_server.service.base import Context, Service, rpc
from outboard_server.service.departures import check_client_id
from outboard_server.service.effects import effects_of
from outboard_server.service.transfers import header_of
from outboard_server.state.runtime import Runtime

_MARGIN_SECONDS = 10.0
_SILENT_SECONDS = 3 * wire.HEARTBEAT_SECONDS


class Clients(Service):
    full_name = "outboard.v1.Clients"
    add_to_server = add_ClientsServicer_to_server

    def __init__(self, runtime: Runtime, authenticator: Authenticator) -> None:
        super().__init__(runtime, authenticator)
        self._departures = departures.Departures(runtime)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self._departures.running():
            yield

    @rpc
    async def Attend(
        self, requests: AsyncIterator[pb.Heartbeat], context: Context
    ) -> pb.AttendResponse:
        user, first = self.principal(context).account.user, await header_of(requests)
        client, heard_at, is_refused = check_client_id(first.client), time.monotonic(), False
        self._departures.arrive(user, client, context)
        try:
            async for heartbeat in requests:
                self.principal(context)
                heard_at = time.monotonic()
                if heartbeat.leave:
                    await self._departures.leave(user, client)
                    break
        except Error:
            is_refused = True  # The client lives, and its token may become valid again.
            raise
        finally:
            seconds = departures.LONG_ABSENCE_SECONDS
            if not is_refused and time.monotonic() < heard_at + _SILENT_SECONDS:
                seconds = min(seconds, max(0.0, first.reconnect) + _MARGIN_SECONDS)
            self._departures.lose(user, client, context, seconds)
        return pb.AttendResponse()

    @rpc
    async def Settle(self, request: pb.SettleRequest, context: Context) -> pb.Settlement:
        sequence = limits.check_name(request.lane, "lane")
        effects = effects_of(self.principal(context).account)
        return await effects.settle(sequence, request.number, request.age)

    @rpc
    async def Leave(self, request: pb.LeaveRequest, context: Context) -> pb.LeaveResponse:
        user = self.principal(context).account.user
        await self._departures.leave(user, check_client_id(request.client))
        return pb.LeaveResponse()
