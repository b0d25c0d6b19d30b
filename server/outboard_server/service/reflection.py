"""gRPC's reflection service, for those who have a token."""

from collections.abc import AsyncIterator, Iterable
from typing import Any

import grpc
from grpc_reflection.v1alpha import reflection

from outboard_server.service.admission import Authenticator
from outboard_server.service.failures import report


class Reflection:
    def __init__(self, authenticator: Authenticator, services: Iterable[str]) -> None:
        self._authenticator = authenticator
        self._standard = reflection.aio.ReflectionServicer([*services, reflection.SERVICE_NAME])

    async def ServerReflectionInfo(
        self, requests: AsyncIterator[Any], context: grpc.aio.ServicerContext
    ) -> None:
        metadata = dict(context.invocation_metadata())
        try:
            self._authenticator.admit(metadata, applications=True)
            async for response in self._standard.ServerReflectionInfo(requests, context):
                self._authenticator.admit(metadata, applications=True)
                await context.write(response)
        except Exception as exception:
            report(exception, context, "ServerReflectionInfo", user="")
