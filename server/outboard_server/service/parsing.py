"""Gives a request that cannot be parsed a typed error, where gRPC would report an unknown one."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from outboard.errors import InvalidArgumentError


class Parsing(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        handler = await continuation(details)
        if handler is None or not details.method.startswith("/outboard."):
            return handler

        def parse(data: bytes) -> Any:
            try:
                return handler.request_deserializer(data)
            except DecodeError as cause:
                error = InvalidArgumentError(f"the request is malformed: {cause}")
            if handler.request_streaming:
                raise error
            return error  # a lone request is parsed before its call starts, so `rpc` raises this

        return handler._replace(request_deserializer=parse)
