"""What a server says that it holds, and calls whose answers nobody reads."""

import contextlib
import queue

import grpc
import psutil

from outboard_protocol import wire
from outboard_protocol.v1.monitoring_pb2 import Overview
from support.raw_calls import METHODS, RawCalls


def overview(server, user) -> Overview:
    with grpc.insecure_channel(server.address) as channel:
        return RawCalls(channel, server.token(user), "none", 30).call("GetOverview", b"")[0]


def usage(server, user):
    (row,) = (row for row in overview(server, user).users if row.name == user)
    return row


def stored_bytes(ws):
    """By the rule that the docs give, for a workspace that has only blobs."""
    return 8192 + sum(spec.nbytes + len(name) + 256 for name, spec in ws.blobs().items())


def resident_bytes(server):
    return psutil.Process(server.process.pid).memory_info().rss


@contextlib.contextmanager
def paused(server, user, workspace, name, *requests):
    """A call that has sent its requests and stays open. The block may read its first answers."""
    method, outbox = METHODS[name], queue.SimpleQueue()
    for request in requests:
        outbox.put(request.SerializeToString())
    if not method.client_streaming:
        outbox.put(None)
    metadata = ("authorization", f"Bearer {server.token(user)}"), (wire.WORKSPACE_KEY, workspace)
    # Without probing, the window stays small, so the server soon has to wait.
    options = ("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)
    with grpc.insecure_channel(server.address, options) as channel:
        send = channel.stream_stream(f"/{method.containing_service.full_name}/{name}")
        call = send(iter(outbox.get, None), metadata=metadata)
        try:
            yield call
        finally:
            call.cancel()
            outbox.put(None)


@contextlib.contextmanager
def full_disk(server):
    """For the length of the block, the server can write no file of more than 100 bytes."""
    process = psutil.Process(server.process.pid)
    before = process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (100, before[1]))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_FSIZE, before)
