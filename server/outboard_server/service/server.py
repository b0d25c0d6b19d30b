"""Starts and stops the gRPC server."""

import asyncio
import contextlib
import gc
import importlib
import pkgutil
import signal
from collections.abc import AsyncIterator, Callable

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from outboard import wire
from outboard.errors import InvalidArgumentError, UnavailableError
from outboard_server.runtime.device import Device
from outboard_server.runtime.workspace import Workspaces
from outboard_server.service import calls
from outboard_server.service.base import Service
from outboard_server.service.workers import Workers

_OPTIONS = (
    *wire.CHANNEL_OPTIONS,
    ("grpc.so_reuseport", 0),  # or a second server would share the port, and half the calls
)
_GRACE_SECONDS = 1.0


@contextlib.asynccontextmanager
async def listening(address: str, device: Device, token: str | None) -> AsyncIterator[str]:
    """Serve for the length of the block, which gets the address with its actual port."""
    host, port = wire.split_address(address)
    if not wire.is_loopback(host):
        raise InvalidArgumentError(
            f"will not listen on {host}: the server has no users or TLS, so it serves only "
            "loopback addresses; reach it from elsewhere through an SSH tunnel"
        )
    server = grpc.aio.server(options=_OPTIONS)
    status = health.aio.HealthServicer()
    _add_services(server, status, device, token)
    for service in Service.__subclasses__():
        await status.set(service.full_name, health_pb2.HealthCheckResponse.SERVING)
    try:
        port = server.add_insecure_port(f"{host}:{port}")
    except RuntimeError:
        raise UnavailableError(f"cannot listen on {host}:{port}; is the port in use?") from None
    await server.start()
    try:
        yield f"{host}:{port}"
    finally:
        await status.enter_graceful_shutdown()
        await server.stop(_GRACE_SECONDS)


def _add_services(
    server: grpc.aio.Server, status: health.aio.HealthServicer, device: Device, token: str | None
) -> None:
    for module in pkgutil.iter_modules(calls.__path__, f"{calls.__name__}."):
        importlib.import_module(module.name)
    workspaces, workers = Workspaces(device), Workers()
    for service in Service.__subclasses__():
        service.add_to_server(service(workspaces, workers, token), server)
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    ours = [service.full_name for service in Service.__subclasses__()]
    names = [*ours, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)


def serve(address: str, device: Device, token: str | None, ready: Callable[[str], None]) -> None:
    """Serve until SIGINT or SIGTERM."""

    async def until_signalled() -> None:
        loop, signalled = asyncio.get_running_loop(), asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, signalled.set)
        async with listening(address, device, token) as bound:
            ready(bound)
            await signalled.wait()

    gc.freeze()  # so that collections during a compilation skip all that was imported
    asyncio.run(until_signalled())
