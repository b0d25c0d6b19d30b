"""How requests are parsed: without copying tensors, and with a typed error for a malformed one."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from outboard_protocol import framing
from outboard_protocol.errors import InvalidArgumentError

# These methods take frames in place of messages, and these write messages that are serialized.
_READERS = {
    "/outboard.v1.Outboard/Feed": framing.FEED_REQUESTS.read,
    "/outboard.v1.Outboard/Run": framing.RUN_REQUESTS.read,
}
_WRITING_BYTES = {"/outboard.v1.Outboard/Fetch", "/outboard.v1.Outboard/Run"}


class Parsing(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        handler = await continuation(details)
        if handler is None or not details.method.startswith("/outboard."):
            return handler
        read = _READERS.get(details.method, handler.request_deserializer)
        write = None if details.method in _WRITING_BYTES else handler.response_serializer

        def parse(data: bytes) -> Any:
            try:
                return read(data)
            except DecodeError as cause:
                error = InvalidArgumentError(f"the request is malformed: {cause}")
            if handler.request_streaming:
                raise error
            return error  # a lone request is parsed before its call starts, so `rpc` raises this

        return handler._replace(request_deserializer=parse, response_serializer=write)
