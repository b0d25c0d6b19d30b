"""gRPC's health service, which needs no token."""

import asyncio

import grpc
from grpc_health.v1 import health, health_pb2

# A message may be as large as a request for inference, and here nobody pays for it.
_ARRIVING = 2


class Health(health.aio.HealthServicer):  # type: ignore[misc]
    """Reads few requests at a time. The others get the whole server's status at once, unread."""

    def __init__(self) -> None:
        super().__init__()
        self._arriving = asyncio.Semaphore(_ARRIVING)

    def handlers(self) -> grpc.GenericRpcHandler:
        codec = (
            health_pb2.HealthCheckRequest.FromString,
            health_pb2.HealthCheckResponse.SerializeToString,
        )
        handlers = {
            "Check": grpc.stream_unary_rpc_method_handler(self._check, *codec),
            "Watch": grpc.stream_stream_rpc_method_handler(self._watch, *codec),
        }
        return grpc.method_handlers_generic_handler(health.SERVICE_NAME, handlers)

    async def _check(self, _: object, context: grpc.aio.ServicerContext) -> object:
        return await self.Check(await self._request(context), context)

    async def _watch(self, _: object, context: grpc.aio.ServicerContext) -> None:
        await self.Watch(await self._request(context), context)

    async def _request(self, context: grpc.aio.ServicerContext) -> object:
        service = health.OVERALL_HEALTH
        if not self._arriving.locked():
            async with self._arriving:
                if request := await context.read():
                    service = request.service[:256]
        return health_pb2.HealthCheckRequest(service=service)
