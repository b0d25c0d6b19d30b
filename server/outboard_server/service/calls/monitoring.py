"""The calls of protos/outboard/v1/monitoring.proto, and the metrics page."""

import contextlib
import logging
from collections.abc import AsyncIterator

from outboard_protocol.errors import CancelledError, InvalidArgumentError, PermissionDeniedError
from outboard_protocol.v1 import monitoring_pb2 as pb
from outboard_protocol.v1.monitoring_pb2_grpc import add_MonitoringServicer_to_server
from outboard_server.service.base import Context, Service, rpc
from outboard_server.service.monitoring.metrics import serving_metrics
from outboard_server.service.monitoring.overview import hide_others_names, overview_of

logger = logging.getLogger("outboard")


class Monitoring(Service):
    full_name = "outboard.v1.Monitoring"
    add_to_server = add_MonitoringServicer_to_server

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        address = self.runtime.settings.metrics
        async with serving_metrics(self.runtime, address) if address else contextlib.nullcontext():
            yield

    @rpc
    async def GetOverview(self, request: object, context: Context) -> pb.Overview:
        principal, overview = self.principal(context), overview_of(self.runtime)
        if not principal.is_admin:
            hide_others_names(overview, principal.account.user)
        return overview

    @rpc
    async def CancelActivity(
        self, request: pb.CancelActivityRequest, context: Context
    ) -> pb.CancelActivityResponse:
        principal, number = self.principal(context), request.number
        user = principal.account.user
        if (activity := self.runtime.activities.current.get(number)) is None:
            raise InvalidArgumentError(f"nothing is running as number {number}; it may have ended")
        if (
            user not in (activity.user, activity.workspace.partition("/")[0])
            and not principal.is_admin
        ):
            raise PermissionDeniedError(
                f"number {number} is {activity.user}'s, and only they, the workspace's owner or an "
                "admin may cancel it"
            )
        activity.interrupt.cancel(CancelledError(f"cancelled by {user}"))
        fields = {"event": "cancelled", "user": activity.user, "by": user, "number": number}
        logger.info("cancelled on request", extra=fields)
        return pb.CancelActivityResponse()
