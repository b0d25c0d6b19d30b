"""Every request gets an answer or a status that says to try again, however many come at once."""

import contextlib
import signal
import subprocess

import numpy as np

import outboard as ob
from support.jobs import eventually
from support.kserve import Application, request
from support.servers import TeamServer

ENDLESS, QUICK = (request("ada/w/f", {"x": np.array(x, np.float32)}) for x in (1, 0))
WITH_A_SHORT_QUEUE = """
import outboard.cli
from outboard_server.state.batching import batcher

batcher.MAX_WAITING = 8
outboard.cli.main()
"""


class Cramped(TeamServer):
    program = "-c", WITH_A_SHORT_QUEUE

    @contextlib.contextmanager
    def paused(self):
        """All that is sent within the block is there at once when the server goes on."""
        self.process.send_signal(signal.SIGSTOP)
        yield
        self.process.send_signal(signal.SIGCONT)


def test_neither_a_burst_nor_stopping_cancels_a_request(tmp_path):
    with (
        Cramped(tmp_path, stderr=subprocess.DEVNULL) as server,
        Application(server.address, server.token("shop", is_application=True)) as shop,
        Application(server.address, server.token("ada")) as other,
    ):
        ws = server.connect("ada", reconnect=0).workspace("w")
        endless = ws.function(lambda x: ob.while_loop(lambda y: y > 0, lambda y: y * 1, x))
        endless.save("f", np.float32(1))
        ws.share("shop", "call")
        shop.send(QUICK)
        other.send(QUICK)

        with server.paused():
            burst = [shop.start(ENDLESS) for _ in range(1600)]
            bystander = other.start(QUICK)
        assert bystander.code().name == "OK"
        eventually(lambda: sum(not call.done() for call in burst) <= 8, 120)
        refusals = {(call.code().name, call.details()) for call in burst if call.done()}
        assert refusals == {
            ("RESOURCE_EXHAUSTED", "shop has 8 calls waiting in 'ada/w' already; try again later")
        }

        waiting = [call for call in burst if not call.done()]
        with server.paused():
            arriving = [other.start(QUICK) for _ in range(100)]
            server.process.send_signal(signal.SIGTERM)
        assert [call.code().name for call in waiting] == ["UNAVAILABLE"] * 8
        statuses = {call.code().name for call in arriving}
        assert statuses <= {"OK", "RESOURCE_EXHAUSTED", "UNAVAILABLE"}
        assert server.process.wait() == 0
