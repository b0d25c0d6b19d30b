"""One user's many calls. tests/soak has the same under real load."""

import asyncio
import subprocess
import sys

import grpc
import psutil
import pytest

import outboard as ob
from outboard_protocol.v1.service_pb2 import HoldRequest
from outboard_protocol.v1.service_pb2_grpc import OutboardStub
from outboard_server.execution.quotas.accounts import MAX_OPEN_CALLS
from support import servers
from support.kserve import Application, request


def test_idle_streams_take_no_threads_and_are_bounded_for_each_user(tmp_path):
    async def attach(stream):
        await stream.write(HoldRequest(session=str(id(stream))))
        await stream.read()

    async def hold_all(server):
        metadata = [("authorization", f"Bearer {server.token('ada')}"), ("outboard-workspace", "w")]
        async with grpc.aio.insecure_channel(
            server.address, [("grpc.enable_http_proxy", 0)]
        ) as channel:
            stub = OutboardStub(channel)
            streams = []
            while len(streams) < MAX_OPEN_CALLS:
                batch = [stub.Hold(metadata=metadata) for _ in range(64)]
                await asyncio.gather(*map(attach, batch))
                streams += batch
            assert psutil.Process(server.process.pid).num_threads() < 50
            with server.connect("bob") as bob:
                assert bob.workspace("w").function(lambda x: x + 1)(1.0) == 2
            with pytest.raises(ob.LimitError, match="4,096 calls and streams open"):
                server.connect("ada")
            with Application(server.address, server.token("ada")) as application:
                assert application.refusal(request("w/f", {})) == (
                    "RESOURCE_EXHAUSTED", "ada has 4,096 calls open already; try again later",
                )  # fmt: skip

    with servers.TeamServer(tmp_path) as server:
        with server.connect("ada") as ada:
            ada.workspace("w")
        asyncio.run(hold_all(server))


def test_a_small_crowd_gets_right_answers():
    soak = servers.TESTS / "soak/crowd.py"
    done = subprocess.run([sys.executable, soak, "16", "4"], capture_output=True, text=True)
    assert "with no error" in done.stdout, done.stderr
