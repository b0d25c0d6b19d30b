"""A client that has gone leaves nothing behind, and one that lives loses nothing."""

import contextlib
import gc
import queue
import signal
import subprocess
import sys
import time

import grpc
import numpy as np
import pytest

import outboard as ob
from outboard.caffe2 import workspace as caffe2
from outboard_protocol import wire
from outboard_protocol.v1 import service_pb2, workspaces_pb2
from outboard_protocol.v1.clients_pb2 import Heartbeat, LeaveRequest
from outboard_protocol.v1.clients_pb2_grpc import ClientsStub
from support import servers
from support.proxy import Proxy
from support.raw_calls import RawCalls

RESULT_BYTES = 4_000_000
MARGIN_SECONDS = 0.2

HASTY_SERVER = f"""
import os
from outboard.cli import main
from outboard_server.service import departures
from outboard_server.service.servicers import clients
clients._MARGIN_SECONDS = {MARGIN_SECONDS}
clients._SILENT_SECONDS = float(os.environ.get("SILENT", 15))
departures.LONG_ABSENCE_SECONDS = float(os.environ.get("LONG", 1000))
main()
"""

SCRIPT = f"""
import os, sys, time, numpy as np, outboard as ob
from outboard.caffe2 import workspace
client = ob.connect(reconnect=0)
guard = workspace.ClientGuard(client)
guard.__enter__()
workspace.FeedBlob("x", np.ones(3))
ws = client.workspace("w")

@ws.function
def step():
    ws["count"] += 1
    return ob.ones({RESULT_BYTES}, np.uint8)

step()
print("ready", flush=True)
sys.stdin.read()
"""


class HastyServer(servers.TeamServer):
    program = ("-c", HASTY_SERVER)


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    with HastyServer(tmp_path_factory.mktemp("data")) as server:
        yield server


@pytest.fixture
def user(box):
    """A new user, whose workspace "w" has a count."""
    name = f"user{len(box._tokens)}"
    with box.connect(name) as client:
        client.workspace("w").feed("count", 0)
    return name


@pytest.fixture
def raw(box, user):
    with grpc.insecure_channel(box.address) as channel:
        calls = RawCalls(channel, box.token(user), "w", 30)
        calls.stub, calls.user = ClientsStub(channel), user
        yield calls


def holds_a_result(raw):
    (overview,) = raw.call("GetOverview", b"")
    (used,) = (user.memory_used for user in overview.users if user.name == raw.user)
    return used >= RESULT_BYTES


def workspaces(raw):
    return list(raw.call("ListWorkspaces", b"")[0].names)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def leave_a_result(client):
    ws = client.workspace("w")

    @ws.function
    def step():
        ws["count"] += 1
        return ob.ones(RESULT_BYTES, np.uint8)

    step()


def attending(raw, client):
    heartbeats = queue.SimpleQueue()
    heartbeats.put(Heartbeat(client=client))
    call = raw.stub.Attend.future(iter(heartbeats.get, None), metadata=list(raw.metadata.items()))
    call.add_done_callback(lambda _: heartbeats.put(None))
    return call


def open_private(raw, client):
    request = workspaces_pb2.OpenWorkspaceRequest(private_to=client)
    raw.call("OpenWorkspace", request, metadata={wire.WORKSPACE_KEY: client})


def test_close_returns_when_all_is_freed(box, user, raw):
    with box.connect(user) as bystander, caffe2.ClientGuard(bystander):
        others = workspaces(raw)
        client = box.connect(user)
        client._private_workspace("private-", client)
        leave_a_result(client)
        assert (holds_a_result(raw), len(workspaces(raw))) == (True, 3)
        client.close()
        assert (holds_a_result(raw), workspaces(raw)) == (False, others)


def test_a_dropped_client_leaves(box, user, raw):
    client = ob.connect(box.address, box.token(user), reconnect=1000)
    leave_a_result(client)
    assert holds_a_result(raw)
    del client
    gc.collect()
    eventually(lambda: not holds_a_result(raw))


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_a_process_that_ends_without_closing_leaves_nothing(box, user, raw, ending):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    script = SCRIPT.replace("reconnect=0", "reconnect=1000") if ending == "exit" else SCRIPT
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, env=box.environment(user), text=True, **pipes) as process:
        assert process.stdout.readline() == "ready\n", process.stderr.read()
        assert (holds_a_result(raw), len(workspaces(raw))) == (True, 2)
        if ending == "kill":
            process.kill()
        assert process.communicate() == ("", "")
    assert process.returncode == (-signal.SIGKILL if ending == "kill" else 0)
    eventually(lambda: (holds_a_result(raw), workspaces(raw)) == (False, ["w"]))


def test_a_forked_child_takes_nothing_of_its_parents_along(box, user, raw):
    script = """
if not (child := os.fork()):
    step()
    client.close()
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
time.sleep(2.5)
print(workspace.FetchBlob("x"), ws.fetch("count"))
"""
    script = SCRIPT.replace("reconnect=0", "reconnect=1.8") + script
    printed = servers.run_python(script, env=box.environment(user), stdin=subprocess.DEVNULL)
    assert printed == "ready\n[1. 1. 1.] 2\n"
    assert (holds_a_result(raw), workspaces(raw)) == (False, ["w"])


def test_an_idle_client_keeps_its_private_workspace_through_a_cut(box, user):
    with (
        Proxy(box.address) as proxy,
        ob.connect(proxy.address, box.token(user), reconnect=1.8) as client,
        caffe2.ClientGuard(client),
    ):
        caffe2.FeedBlob("x", np.ones(3))
        proxy.cut()
        time.sleep(2.5)
        assert caffe2.FetchBlob("x").tolist() == [1, 1, 1]


def test_a_client_that_is_back_too_late_is_told_and_can_start_again(box, user, raw):
    with (
        Proxy(box.address) as proxy,
        ob.connect(proxy.address, box.token(user), reconnect=0.1) as client,
        caffe2.ClientGuard(client),
    ):
        caffe2.FeedBlob("x", np.ones(3))
        proxy.cut_chance = 1
        proxy.cut()
        eventually(lambda: workspaces(raw) == ["w"])
        proxy.cut_chance = 0
        time.sleep(1.1)  # gRPC's longest pause between attempts to connect
        with pytest.raises(ob.WorkspaceNotFoundError, match="out of touch for too long"):
            caffe2.FetchBlob("x")
        caffe2.ResetWorkspace()
        caffe2.FeedBlob("x", np.ones(3))
    assert workspaces(raw) == ["w"]


@pytest.mark.parametrize("how", ["cut", "leave"])
def test_a_late_copy_of_a_departed_clients_call_is_not_applied_again(box, user, raw, how):
    ws, call = box.connect(user).workspace("w"), attending(raw, "gone")
    open_private(raw, "gone")
    delete = service_pb2.DeleteBlobRequest(name="count")
    raw.call("DeleteBlob", delete, metadata={wire.CALL_KEY: "gone-0.1"})
    if how == "leave":
        raw.call("Leave", LeaveRequest(client="gone"))
    call.cancel()
    eventually(lambda: workspaces(raw) == ["w"])
    ws.feed("count", 1)
    with pytest.raises(ob.CancelledError) if how == "leave" else contextlib.nullcontext():
        raw.call("DeleteBlob", delete, metadata={wire.CALL_KEY: "gone-0.1"})
    assert ws.fetch("count") == 1


def test_another_user_cannot_end_a_client(box, user, raw):
    open_private(raw, "mine")
    bearer = {"authorization": f"Bearer {box.token('stranger')}"}
    raw.call("Leave", LeaveRequest(client="mine"), metadata=bearer)
    assert workspaces(raw) == ["mine", "w"]
    with pytest.raises(ob.InvalidArgumentError, match="letters and digits"):
        raw.call("Leave", LeaveRequest(client=""))


def test_a_silent_client_has_long_and_so_has_each_after_a_restart(tmp_path, monkeypatch):
    monkeypatch.setenv("SILENT", "0")
    with HastyServer(tmp_path) as box, grpc.insecure_channel(box.address) as channel:
        raw, client = RawCalls(channel, box.token("ada"), "w", 30), box.connect("ada")
        raw.stub = ClientsStub(channel)
        living, _ = client._private_workspace("living-", client)
        call = attending(raw, "asleep")
        open_private(raw, "asleep")
        call.cancel()
        time.sleep(3 * MARGIN_SECONDS)
        assert client.workspaces() == ["asleep", living.name]
        monkeypatch.setenv("LONG", "3")
        box.kill()
        box.start()
        watcher = box.connect("ada")
        assert watcher.workspaces() == ["asleep", living.name]
        eventually(lambda: "asleep" not in watcher.workspaces())
        assert watcher.workspaces() == [living.name]
