"""The RPCs of protos/outboard/v1/monitoring.proto, and the metrics page."""

import contextlib
import logging

from outboard_protocol.errors import CancelledError, InvalidArgumentError, PermissionDeniedError
from outboard_protocol.v1 import monitoring_pb2 as pb
from outboard_server.service.call import Call
from outboard_server.service.monitoring.metrics import serving_metrics
from outboard_server.service.monitoring.overview import hide_others_names, overview_of
from outboard_server.service.servicer import Servicer

logger = logging.getLogger("outboard")


class Monitoring(Servicer):
    descriptor = pb.DESCRIPTOR.services_by_name["Monitoring"]

    def running(self) -> contextlib.AbstractAsyncContextManager[object]:
        address = self.runtime.settings.metrics
        return serving_metrics(self.runtime, address) if address else contextlib.nullcontext()

    async def GetOverview(self, request: object, call: Call) -> pb.Overview:
        overview = overview_of(self.runtime)
        if not call.principal.is_admin:
            hide_others_names(overview, call.user)
        return overview

    async def CancelActivity(
        self, request: pb.CancelActivityRequest, call: Call
    ) -> pb.CancelActivityResponse:
        user, number = call.user, request.number
        if (activity := self.runtime.activities.current.get(number)) is None:
            raise InvalidArgumentError(f"nothing is running as number {number}; it may have ended")
        owner = activity.workspace.partition("/")[0]
        if user not in (activity.user, owner) and not call.principal.is_admin:
            raise PermissionDeniedError(
                f"number {number} is {activity.user}'s, and only they, the workspace's owner or an "
                "admin may cancel it"
            )
        activity.interrupt.cancel(CancelledError(f"cancelled by {user}"))
        fields = {"event": "cancelled", "user": activity.user, "by": user, "number": number}
        logger.info("cancelled on request", extra=fields)
        return pb.CancelActivityResponse()
