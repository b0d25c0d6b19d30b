"""Turns whatever a call raises into one of our errors, and that into a gRPC status."""

import contextlib
import logging
from collections.abc import AsyncIterator

import grpc

from outboard import limits, wire
from outboard.errors import DeviceError, Error, InternalError, OutOfMemoryError, RolledBackError
from outboard_kernels.backend import DeviceFailed
from outboard_server.quotas.accounts import current_caller

logger = logging.getLogger("outboard")


def as_error(exception: Exception, method: str) -> Error:
    """Also logs it. The log has no message, which could show one user's names to another."""
    error = _translated(exception)
    caller = current_caller.get(None)
    fields = {
        "user": caller.account.user if caller else "",
        "method": method,
        "reason": error.reason,
    }
    logger.info("a call failed", extra={"event": "call_failed", **fields})
    return error


def _translated(exception: Exception) -> Error:
    if isinstance(exception, Error):
        return exception
    if isinstance(exception, MemoryError):
        return OutOfMemoryError(str(exception) or "the server is out of memory")
    logger.error("a call failed unexpectedly", exc_info=exception)
    kind = DeviceError if isinstance(exception, DeviceFailed) else InternalError
    return kind(f"{type(exception).__name__}: {exception}")


def bounded_message(error: Error) -> str:
    encoded = str(error).encode(errors="replace")
    if len(encoded) <= limits.MAX_ERROR_BYTES:
        return encoded.decode()
    half = limits.MAX_ERROR_BYTES // 2  # the origin is at the start, and the cause at the end
    return b" ... ".join([encoded[:half], encoded[-half:]]).decode(errors="ignore")


@contextlib.asynccontextmanager
async def reported_to(context: grpc.aio.ServicerContext, method: str) -> AsyncIterator[None]:
    try:
        yield
    except Exception as exception:
        if context.done():  # the client has gone, which is why reading or writing failed
            return
        error = as_error(exception, method)
        trailers = [(wire.REASON_KEY, error.reason)]
        if isinstance(error, RolledBackError):  # so that the client knows which mark to drop
            trailers += [
                (k, v) for k, v in context.invocation_metadata() if k == wire.WORKSPACE_KEY
            ]
        await context.abort(error.status, bounded_message(error), tuple(trailers))
