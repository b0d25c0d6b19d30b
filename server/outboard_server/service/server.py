"""Starts and stops the gRPC server."""

import asyncio
import contextlib
import gc
import importlib
import os
import pkgutil
import signal
import sys
import threading
from collections.abc import AsyncIterator, Callable

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2_grpc

from outboard_kernels.cpu.memory import total_bytes
from outboard_protocol import wire
from outboard_protocol.errors import DeviceError, UnavailableError
from outboard_server.execution.scheduling.interrupt import Stopping
from outboard_server.service import calls
from outboard_server.service.admission import Authenticator
from outboard_server.service.backups import saving_on_request
from outboard_server.service.base import Service
from outboard_server.service.parsing import Parsing
from outboard_server.service.reflection import Reflection
from outboard_server.service.upkeep import keep_up, watch_memory
from outboard_server.state.access.certificates import Identity
from outboard_server.state.runtime import Runtime

_OPTIONS = (
    *wire.CHANNEL_OPTIONS,
    ("grpc.so_reuseport", 0),  # or a second server would share the port, and half the calls
)
_AMPLE_MEMORY = 8 << 30
_GRACE_SECONDS = 1.0
_EXIT_SECONDS = 5.0


@contextlib.asynccontextmanager
async def listening(
    address: str, runtime: Runtime, authenticator: Authenticator, identity: Identity | None = None
) -> AsyncIterator[str]:
    """Serve for the length of the block, which gets the address with its actual port."""
    host, port = wire.split_address(address)
    server = grpc.aio.server(interceptors=[Parsing()], options=[*_OPTIONS, *_flow_control()])
    status = health.aio.HealthServicer()
    services = _add_services(server, status, runtime, authenticator)

    async def report_health(admits_users: bool) -> None:
        answers = health_pb2.HealthCheckResponse
        for name in (health.OVERALL_HEALTH, *(service.full_name for service in services)):
            await status.set(name, answers.SERVING if admits_users else answers.NOT_SERVING)

    await report_health(True)
    try:
        if identity:
            port = server.add_secure_port(f"{host}:{port}", grpc.ssl_server_credentials([identity]))
        else:
            port = server.add_insecure_port(f"{host}:{port}")
    except RuntimeError:
        raise UnavailableError(f"cannot listen on {host}:{port}; is the port in use?") from None
    async with contextlib.AsyncExitStack() as running:
        await running.enter_async_context(runtime.workspaces.running())
        await running.enter_async_context(saving_on_request(runtime))
        for service in services:
            await running.enter_async_context(service.running())
        running.callback(asyncio.create_task(keep_up(runtime)).cancel)
        running.callback(asyncio.create_task(watch_memory(runtime)).cancel)
        running.callback(asyncio.create_task(authenticator.watch(report_health)).cancel)
        await server.start()
        try:
            yield f"{host}:{port}"
        finally:
            await status.enter_graceful_shutdown()
            await _stop(server, runtime)


def _flow_control() -> list[tuple[str, int]]:
    """gRPC fills a stream's window while the upload waits for room, and nobody is charged for it.

    Windows grow to suit the link, which a server with little memory cannot afford.
    """
    if (total := total_bytes()) >= _AMPLE_MEMORY:
        return []
    return [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", total // 512)]


async def _stop(server: grpc.aio.Server, runtime: Runtime) -> None:
    """Saving waits for no call, and calls have a moment to send the answers that they owe."""
    for activity in list(runtime.activities.current.values()):
        activity.interrupt.cancel(Stopping())
    closing = asyncio.create_task(server.stop(_GRACE_SECONDS))
    try:
        await runtime.workspaces.stop()
    finally:
        await asyncio.wait([closing], timeout=2 * _GRACE_SECONDS)


def _add_services(
    server: grpc.aio.Server,
    status: health.aio.HealthServicer,
    runtime: Runtime,
    authenticator: Authenticator,
) -> list[Service]:
    for module in pkgutil.iter_modules(calls.__path__, f"{calls.__name__}."):
        importlib.import_module(module.name)
    services = [kind(runtime, authenticator) for kind in Service.__subclasses__()]
    for service in services:
        type(service).add_to_server(service, server)
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    names = [*(service.full_name for service in services), health.SERVICE_NAME]
    reflection_pb2_grpc.add_ServerReflectionServicer_to_server(
        Reflection(authenticator, names), server
    )
    return services


def serve(
    address: str,
    runtime: Runtime,
    authenticator: Authenticator,
    ready: Callable[[str], None],
    identity: Identity | None = None,
) -> None:
    """Serve until a signal says to stop; or raise if a device fails for good, to be restarted."""
    failures: list[Exception] = []

    async def until_stopped() -> None:
        loop, stop = asyncio.get_running_loop(), asyncio.Event()

        def fail(error: Exception) -> None:
            failures.append(error)
            loop.call_soon_threadsafe(stop.set)

        for device in runtime.devices.all():
            device.backend.on_fatal_error = fail
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, stop.set)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            loop.add_signal_handler(signal.SIGHUP, stop.set)
        status = 1
        try:
            async with listening(address, runtime, authenticator, identity) as bound:
                ready(bound)
                await stop.wait()
            status = 1 if failures else 0
        finally:
            if stop.is_set():
                _exit_soon(status)

    # A compilation's objects would otherwise set off long collections, and its Python would keep
    # the event loop waiting for 5 ms at each of the many handovers that a step takes.
    gc.freeze()
    gc.set_threshold(20_000, 3, 300)
    sys.setswitchinterval(0.0005)
    try:
        asyncio.run(until_stopped())
    finally:
        if failures:  # which is then also why the last save may have failed
            raise DeviceError(
                f"the GPU has failed, and only a new process can use it: {failures[0]}"
            )


def _exit_soon(status: int) -> None:
    """Saving is over, but Python would wait for threads, which may be in a long kernel."""
    timer = threading.Timer(_EXIT_SECONDS, os._exit, [status])
    timer.daemon = True
    timer.start()
