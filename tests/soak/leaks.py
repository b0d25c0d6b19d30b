"""Every kind of call, and of failure: python tests/soak/leaks.py [--calls N] [--gc on|off]

Three users, whose workspaces are larger than their quotas, make seeded calls from two threads each.
It fails on an untyped error, a lost or doubled step, a charge that is not the user's stored bytes
in the end, or memory that has grown by a tenth since the warm-up.
"""

import argparse
import collections
import contextlib
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

import outboard as ob
from outboard_protocol import graph, wire
from outboard_protocol.v1 import monitoring_pb2
from outboard_protocol.v1 import service_pb2 as pb
from support import meters, onnx_models
from support.jobs import FOREVER, eventually
from support.raw_calls import RawCalls, run_request
from support.servers import TeamServer

USERS = ("ada", "bob", "cy")
WORKSPACES = 3  # for each of a user's two threads
ELEMENTS = 2 << 20  # of int32, in each workspace
QUOTA = 44 << 20

DOOMED_CLIENT = """
import sys, numpy as np, outboard as ob
from outboard.caffe2 import workspace
workspace.FeedBlob("private", np.ones(100_000))
ws = ob.connect(reconnect=0).workspace(sys.argv[1])
held = ws.tensor(np.ones(200_000)) + 1
@ws.function
def step():
    ws["other"] = ws["other"] + 1
    return ws["w"][:200_000]
step()
print(flush=True)
while True:
    step()
"""


class Server(TeamServer):
    def __init__(self, data, collects):
        super().__init__(data, "--quota", QUOTA, stderr=subprocess.DEVNULL)
        start = f"import gc, outboard.cli; gc.{'enable' if collects else 'disable'}()"
        self.program = "-c", f"{start}; outboard.cli.main()"


class Worker:
    """One thread's workspaces, in each of which "w" counts the steps that have committed."""

    def __init__(self, server, user, number, model):
        self.server, self.user, self.model = server, user, model
        self.chance = random.Random(f"{user}{number}")
        self.client = server.connect(user)
        self.reader = USERS[USERS.index(user) - 1]
        self.counts = dict.fromkeys((f"w{number}{k}" for k in range(WORKSPACES)), 0)
        for name in self.counts:
            ws = self.client.workspace(name)
            ws.feed("w", np.zeros(ELEMENTS, np.int32))
            ws.feed("other", np.int32(0))
            ws.share(self.reader, "read")

    def work(self, calls):
        acts, tally = [getattr(self, name) for name in dir(self) if name[:3] == "do_"], []
        for act in self.chance.choices(acts, k=calls):
            ws = self.client.workspace(self.chance.choice(list(self.counts)))
            try:
                act(ws)
                tally.append("done")
            except (ob.QuotaError, ob.CheckError, ob.DeadlineError, ob.CancelledError) as error:
                tally.append(type(error).__name__)
            except (ob.IndexOutOfRangeError, ob.ShapeError, ob.PermissionDeniedError) as error:
                tally.append(type(error).__name__)
        return collections.Counter(tally)

    def tidy(self):
        """Leave only blobs, and check the counts."""
        for name, count in self.counts.items():
            ws = self.client.workspace(name)
            for job in ws.jobs():
                job.delete()
            for checkpoint in ws.checkpoints():
                ws.delete_checkpoint(checkpoint.name)
            for model in ws.models():
                ws.delete_model(model)
            for function in ws.functions():
                ws.delete_function(function)
            assert (ws.fetch("w") == count).all(), name

    def stepping(self, ws):
        @ws.function
        def step(x):
            ws["w"] = ws["w"] + 1
            ob.check(x.sum() > 0, "a bad batch")
            return ws["w"][: x.shape[0]]

        return step

    def batch(self, sign=1):
        return np.full(self.chance.choice([1, 1000, 500_000]), sign, np.float32)

    def do_step(self, ws):
        (first, *_) = self.stepping(ws)(self.batch())[:1]
        self.counts[ws.name] += 1
        assert first == self.counts[ws.name]

    def do_excerpt(self, ws):
        assert ws.function(lambda: (ws["w"] + 1)[-1:])() == self.counts[ws.name] + 1

    def do_failed_step(self, ws):
        self.stepping(ws)(self.batch(-1))

    def do_bad_index(self, ws):
        ws.function(lambda i: ob.take(ws["w"] * 2, i))(np.array([ELEMENTS]))

    def do_bad_shape(self, ws):
        ws.function(lambda x: ws["w"] + x)(np.ones(300_000, np.int32))

    def do_too_much(self, ws):
        ws.function(lambda x: ob.sort(ob.ones(QUOTA // 3) * x).sum())(self.batch()[:1])

    def do_abandoned_pipeline(self, ws):
        with self.stepping(ws).map([(self.batch(),)] * 20) as steps:
            try:
                next(steps)
            finally:
                steps.close()
                self.counts[ws.name] += steps.committed

    def do_timeout(self, ws):
        def loop(x):
            return ob.while_loop(lambda v: v.sum() > 0, lambda v: v + 1, x)

        ws.function(loop, timeout=0.05)(self.batch())

    def do_gradient(self, ws):
        ws.function(lambda x: ob.grad(ob.tanh(x * ob.random.normal(x.shape)).sum(), x))(
            self.batch()
        )

    def do_eager(self, ws):
        x = ws.tensor(self.batch())
        assert (x + x).max().item() == 2

    def do_feed_and_delete(self, ws):
        ws.feed("extra", self.batch())
        ws.delete("extra")

    def do_function(self, ws):
        table = np.arange(50_000)
        ws.function(lambda i: ob.take(table, i)).save("look up", np.array(0))
        assert ws.load_function("look up")(np.array(7)) == 7

    def do_model(self, ws):
        ws.load_onnx(self.model, "dense", replace=True)(onnx_models.normal(2, 64))

    def do_profile(self, ws):
        self.stepping(ws).profile(self.batch())

    def do_checkpoint(self, ws):
        ws.checkpoint("last", replace=True)
        ws.restore("last")

    def do_fork(self, ws):
        fork = ws.fork(f"fork of {ws.name}")
        self.client.delete_workspace(fork.name)

    def do_job(self, ws):
        @ws.function
        def step():
            ws["other"] = ws["other"] + 1
            return ws["other"]

        job = step.start(**self.chance.choice([FOREVER, {"steps": 5}]))
        try:
            job.results()
        finally:
            job.delete()

    def do_read(self, ws):
        with self.server.connect(self.reader) as client:
            shared = client.workspace(f"{self.user}/{ws.name}")
            assert shared.function(lambda: shared["w"].max())() == self.counts[ws.name]
            self.stepping(shared)(self.batch())

    def do_paused_fetch(self, ws):
        user, request = self.chance.choice([self.user, self.reader]), pb.FetchRequest(name="w")
        with meters.paused(self.server, user, f"{self.user}/{ws.name}", "Fetch", request) as call:
            with contextlib.suppress(grpc.RpcError):
                next(call)
            self.do_step(ws)

    def do_paused_steps(self, ws):
        body = graph.Graph([], [graph.Node("onnx", "Neg", ["@w"], ["y"], {})], ["y"])
        request = run_request(ws._remote.register(graph.encode(body)), [])
        with meters.paused(self.server, self.user, ws.name, "Run", *[request] * 3) as call:
            next(call)

    def do_broken_upload(self, ws):
        spec = wire.encode_spec(np.empty(ELEMENTS, np.int16))
        half = pb.FeedRequest(name="never", spec=spec, data=bytes(ELEMENTS))
        with meters.paused(self.server, self.user, ws.name, "Feed", half):
            time.sleep(0.02)

    def do_cancelled_job(self, ws):
        job = ws.function(lambda: ws["w"][:9].sum()).start(**FOREVER)
        try:
            rows = meters.overview(self.server, self.user).jobs
            (number,) = (row.number for row in rows if row.job.id == job.id)
            with grpc.insecure_channel(self.server.address) as channel:
                calls = RawCalls(channel, self.server.token(self.user), ws.name, 30)
                calls.call("CancelActivity", monitoring_pb2.CancelActivityRequest(number=number))
            job.wait()
        finally:
            job.delete()

    def killed_client(self):
        command = [sys.executable, "-c", DOOMED_CLIENT, next(iter(self.counts))]
        environment = self.server.environment(self.user)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, env=environment, **pipes) as process:
            process.stdout.readline()
            process.kill()


def one_round(server, workers, calls, kills):
    """Gives the outcomes, and the server's memory once it is at rest."""
    with ThreadPoolExecutor(len(workers) + 1) as threads:
        killing = threads.submit(lambda: [w.killed_client() for w in workers[:kills]])
        outcomes = sum(threads.map(lambda w: w.work(calls), workers), collections.Counter())
        killing.result()
    for worker in workers:
        worker.tidy()
        worker.client.close()
        worker.client = server.connect(worker.user)
    for user in USERS:
        eventually(lambda user=user: is_charged_fairly(server, user), 90)
    time.sleep(11 if kills else 0)  # An idle server gives its free memory back.
    return outcomes, meters.resident_bytes(server)


def is_charged_fairly(server, user):
    """Each of their workspaces counts on disk, and those that are in use count in memory."""
    with server.connect(user) as client:
        names = [name for name in client.workspaces() if "/" not in name]
        if len(names) > 2 * WORKSPACES:  # A killed client's private one has yet to go.
            return False
        sizes = [meters.stored_bytes(client.workspace(name)) for name in names]
    used, size = meters.usage(server, user), sizes[0]
    in_use = range(size, QUOTA, size)
    return used.disk_used == sum(sizes) and used.memory_used in in_use


def soak(data, calls, collects, kills=3, rounds=4):
    """Gives the outcomes of the calls, and the server's memory after each round."""
    model = onnx_models.save(onnx_models.dense(), data / "dense.onnx")
    with Server(data, collects) as server:
        for user in USERS:
            server.token(user)
        workers = [Worker(server, user, number, model) for number in range(2) for user in USERS]
        results = [one_round(server, workers, calls, kills) for _ in range(rounds)]
    outcomes, resident = zip(*results, strict=True)
    return sum(outcomes, collections.Counter()), resident


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--calls", type=int, default=150, help="for each thread, in each round")
    parser.add_argument("--gc", choices=["on", "off"], default="off")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        outcomes, resident = soak(Path(folder), options.calls, options.gc == "on")
    print(f"{outcomes.total():,} acts:", dict(outcomes))
    print("charges are right; memory by round:", *(f"{n >> 20} MiB" for n in resident))
    sys.exit(resident[-1] > 1.1 * resident[0])
