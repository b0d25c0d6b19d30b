import concurrent.futures
import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

import grpc
import psutil
import pytest

import outboard as ob
from outboard import wire
from outboard.v1.service_pb2 import ServerInfo
from support import servers
from support.graphs import endless_loop, registered


@contextlib.contextmanager
def serving(*options):
    """`outboard serve`, and its address."""
    command = [sys.executable, "-m", "outboard", "serve", "--listen", "127.0.0.1:0", *options]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        try:
            yield process, process.stdout.readline().removeprefix("listening on ").strip()
        finally:
            process.kill()


@pytest.fixture
def reserved():
    """A loopback socket of ours that refuses connections until it listens, and its address."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound, f"127.0.0.1:{bound.getsockname()[1]}"


def test_serve_says_which_device_and_stops_on_sigterm_during_a_run(tmp_path, monkeypatch):
    with serving("--data", tmp_path / "data") as (process, address):
        monkeypatch.setenv("OUTBOARD_ADDRESS", address)
        with ob.connect(reconnect=0) as client, concurrent.futures.ThreadPoolExecutor() as threads:
            ws = client.workspace("w")
            ws.feed("count", 0)
            spinning = threads.submit(registered(ws, endless_loop()))
            time.sleep(0.3)
            process.send_signal(signal.SIGTERM)
            assert process.wait() == 0
            assert isinstance(spinning.exception(), ob.Error)
            assert f"using {client.device}" in process.stderr.read()


def test_serve_refuses_with_a_reason(reserved, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    reserved[0].listen()
    for options, reason in [
        (["--listen", "gpu-box.invalid:7460"], "only loopback"),
        (["--listen", "localhost:port"], "HOST:PORT"),
        (["--listen", reserved[1]], "in use"),
        (["--device", "cuda"], "no GPU can be used"),
    ]:
        with serving(*options) as (process, _):
            assert process.wait() == 1
            log = process.stderr.read()
        assert reason in log
        assert "Traceback" not in log


def test_a_client_gets_an_error_while_the_server_is_down_and_works_once_it_is_back():
    with serving() as (_, address):
        client = ob.connect(address, token="ignored", reconnect=0)
        double = client.workspace("w").function(lambda x: 2 * x)
        assert double(1.0) == 2
    with pytest.raises(ob.UnavailableError, match=address):
        double(1.0)
    with serving("--listen", address), client:
        client.workspace("w")
        assert double(2.0) == 4
    with pytest.raises(ob.UnavailableError, match="closed"):
        double(1.0)


def test_a_server_that_is_down_or_silent_is_an_error(reserved):
    bound, address = reserved
    with pytest.raises(ob.UnavailableError, match=f"cannot reach the server at {address}"):
        ob.connect(address)
    bound.listen()
    with pytest.raises(ob.UnavailableError, match="did not answer"):
        ob.connect(address, timeout=0.3)
    with pytest.raises(ob.InvalidArgumentError, match="OUTBOARD_ADDRESS"):
        ob.connect()


@pytest.mark.parametrize(
    ("service", "message"),
    [("outboard.v1.Outboard", "speaks protocol 9"), ("other", "does not speak")],
)
def test_a_server_of_another_protocol_is_an_error(service, message):
    greet = grpc.unary_unary_rpc_method_handler(
        lambda *_: ServerInfo(protocol=9).SerializeToString()
    )
    handler = grpc.method_handlers_generic_handler(service, {"GetServerInfo": greet})
    server = grpc.server(concurrent.futures.ThreadPoolExecutor(1), [handler])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    with pytest.raises(ob.ProtocolError, match=message):
        ob.connect(f"127.0.0.1:{port}")
    server.stop(0).wait()


def test_a_proxy_setting_does_not_catch_loopback(reserved):
    proxies = dict.fromkeys(["http_proxy", "https_proxy", "grpc_proxy"], f"http://{reserved[1]}")
    environment = os.environ | proxies | {"no_proxy": "", "NO_PROXY": ""}
    code = "import outboard as ob; print(ob.embedded().workspace('w').function(ob.exp)(0.0))"
    assert servers.run_python(code, env=environment) == "1.0\n"


def test_pings_do_not_end_a_long_silent_run(ws, server, monkeypatch):
    """A server with gRPC's defaults would hang up at the third ping."""
    eager = dict(wire.CHANNEL_OPTIONS) | {"grpc.keepalive_time_ms": 1000}
    monkeypatch.setattr(wire, "CHANNEL_OPTIONS", tuple(eager.items()))
    ws.feed("count", 0)
    with ob.connect(server.address, server.token) as client, pytest.raises(ob.DeadlineError):
        registered(client.workspace(ws.name), endless_loop(), timeout=6)()


FORKING = """
import multiprocessing, os, outboard as ob
client = ob.embedded(device="cpu")
ws = client.workspace("w")
ws.feed("count", 0)

@ws.function
def count():
    ws["count"] += 1

def fork(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0, child.exitcode
"""


def test_a_forked_child_and_its_parent_both_work():
    script = """
for _ in range(25):
    count()
    fork(lambda: (count(), list(count.map([()] * 2)), ws.fetch("count"), client.close()))
fork(lambda: ob.embedded(device="cpu").workspace("own").feed("x", 1))
print(ws.fetch("count"))
"""
    assert servers.run_python(FORKING + script) == "100\n"


def test_a_child_forked_during_a_call_gets_an_error_and_the_call_goes_on():
    script = """
def refused():
    try:
        count()
    except ob.UnavailableError as error:
        os._exit(0 if "forked during a call" in str(error) else 2)
    os._exit(3)

for done, _ in enumerate(count.map([()] * 100)):
    if done % 20 == 0:
        fork(refused)
print(ws.fetch("count"))
"""
    assert servers.run_python(FORKING + script) == "100\n"


def test_an_embedded_server_is_private_and_ends_with_its_client():
    before = set(psutil.Process().children())
    with ob.embedded(device="cpu") as client:
        (child,) = set(psutil.Process().children()) - before
        with pytest.raises(ob.AuthenticationError):
            ob.connect(client.address)
    assert not child.is_running()


def test_an_embedded_server_ends_when_its_parent_is_killed():
    code = """
import os, psutil, outboard as ob
client = ob.embedded(device="cpu")
print(psutil.Process().children()[0].pid, flush=True)
os.kill(os.getpid(), 9)
"""
    # The server shares the parent's stderr, so this returns only once it has ended too.
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=60)
    assert (done.returncode, int(done.stdout) > 0) == (-9, True)
