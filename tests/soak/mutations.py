"""Sends a server damaged graphs and requests. Each must get a result or a typed error, promptly.

    python tests/soak/mutations.py --cases 10000

A case depends only on the seed and its number, so `--first N --cases 1` repeats one.
"""

import argparse
import contextlib
import copy
import functools
import random
import resource
import runpy
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import grpc
import numpy as np
import psutil
from google.protobuf.message_factory import GetMessageClass

sys.path.insert(0, str(Path(__file__).parents[1]))

import outboard as ob
from outboard._src.trace_cache.calls import Call
from outboard.caffe2 import caffe2_pb2
from outboard_protocol import graph, wire
from outboard_protocol.v1 import graph_pb2, transformations_pb2
from support import mutators, onnx_models, servers, table
from support.graphs import block, op
from support.mutators import Step, damage_bytes, damage_message
from support.raw_calls import METHODS, RawCalls, UntypedError, graph_upload, run_request

QUOTA_BYTES = 64 << 20
ADDRESS_SPACE_BYTES = 2 << 30  # beyond what the server starts with
STEP_SECONDS = 1
ANSWER_SECONDS = 20
CANARY = np.arange(12, dtype=np.float32).reshape(3, 4)
W = np.ones((3, 4), np.float32)


class Cases:
    """Valid steps and requests, and the means to damage and send them."""

    def __init__(self, client, channel, token):
        self._client = client
        self._mutator = mutators.StepMutator(client.operators())
        self._for_steps = RawCalls(channel, token, "steps", ANSWER_SECONDS)
        self._for_requests = RawCalls(channel, token, "requests", ANSWER_SECONDS)
        self._ws = client.workspace("steps")
        self._ws.feed("w", W)
        self._ws.feed("canary", CANARY)
        self._traced = functools.cache(self._trace)

    def make(self, rng, request_share):
        """What the next case is about, and the function that sends it."""
        if rng.random() < request_share:
            return self._request(rng)
        name = rng.choice(sorted(operator_table()))
        sample = rng.choice([r for r in operator_table()[name] if isinstance(r, table.Sample)])
        differentiated = sample.has_gradient and rng.random() < 0.3
        dtype = table.F32 if differentiated else rng.choice(sample.dtypes)
        step = copy.deepcopy(self._traced(name, sample, dtype, differentiated))
        for _ in range(rng.choice((1, 1, 1, 2, 3))):
            self._mutator.damage(step, name, rng)
        serialized = step.graph.SerializeToString(deterministic=True)
        if rng.random() < 0.03:
            serialized = damage_bytes(serialized, rng)
        upload = graph_upload(serialized, step.constants, step.feeds)

        def run():
            (registered,) = self._for_steps.call("RegisterGraph", upload)
            request = run_request(registered.handle, step.feeds, timeout=STEP_SECONDS)
            self._for_steps.call("Run", request)

        if rng.random() < 0.1:
            return name, functools.partial(self._for_steps.call, "DescribeGraph", upload)
        return name, run

    def is_canary_intact(self):
        return np.array_equal(self._ws.fetch("canary"), CANARY)

    def _trace(self, name, sample, dtype, differentiated):
        inputs = table.draw(sample.inputs, dtype, name)

        def gradient(*varied):
            chosen = dict(zip(sample.varied, varied, strict=True))
            result = sample.function(*(chosen.get(k, x) for k, x in enumerate(inputs)))
            return ob.grad(table._project(result), list(varied))

        function = self._ws.function(gradient if differentiated else sample.function)
        arguments = [inputs[k] for k in sample.varied] if differentiated else inputs
        call = Call.of(self._ws._remote, arguments, {})
        serialized, constants = function._traces.get(call.key).encoded
        return Step(graph_pb2.Graph.FromString(serialized), constants, list(call.inputs))

    def _request(self, rng):
        name = rng.choice([*sorted(METHODS), *["Run", "LoadModel", "Transform"] * 4])
        request = GetMessageClass(METHODS[name].input_type)()
        for field, value in self._valid_fields(name, rng).items():
            if field in request.DESCRIPTOR.fields_by_name:
                request.MergeFrom(type(request)(**{field: value}))
        requests, metadata = [request], {}
        match rng.randrange(10):
            case 0:
                requests = [damage_bytes(request.SerializeToString(deterministic=True), rng)]
            case 1 if METHODS[name].client_streaming:
                requests *= rng.choice((0, 2))
            case 2:
                key = rng.choice((wire.WORKSPACE_KEY, wire.CALL_KEY, wire.SEEN_KEY))
                texts = [text for text in mutators.TEXTS if text.isascii() and text.isprintable()]
                metadata[key] = rng.choice([*texts, "%ff", "%00", "a.1", "a.-1", "." + "9" * 5000])
            case _ if name not in ("LoadModel", "Transform") or rng.random() < 0.2:
                for _ in range(rng.choice((1, 1, 2))):
                    damage_message(request, rng)
        if name == "Run" and not 0 < request.step.timeout < STEP_SECONDS:
            request.step.repeats = min(request.step.repeats, 100)  # or it rightly goes on for ever
        return name, functools.partial(self._for_requests.call, name, *requests, metadata=metadata)

    def _valid_fields(self, name, rng):
        """Start the workspace afresh, and give what would be right to send it, by field name."""
        with contextlib.suppress(ob.WorkspaceNotFoundError):
            self._client.delete_workspace("requests")
        ws = self._client.workspace("requests")
        ws.feed("w", W)
        encoded = graph.encode(block("x", [op("@w", "Add", "@w x")], "@w"))
        spec = wire.encode_spec(W)
        fields = {"name": "w", "names": ["w"], "session": "w", "user": "other"}
        fields |= {"spec": spec, "specs": [spec], "data": W.tobytes()}
        if name in ("RegisterGraph", "DescribeGraph", "SaveFunction"):
            upload = graph_upload(*encoded, [W])
            fields |= {field.name: value for field, value in upload.ListFields()}
        elif name == "Run":
            fields["step"] = run_request(ws._remote.register(encoded), [W], timeout=0.5).step
        elif name == "LoadModel":
            data = _damaged_file(onnx_models.dense(), rng)
            fields |= {"name": "model", "file_bytes": len(data), "data": data}
        elif name == "Transform":
            data = _damaged_file(_convolutional_net(ws), rng)
            transformation = rng.choice(transformations_pb2.Transformation.values()[1:])
            fields |= {"transformation": transformation, "net_bytes": len(data), "data": data}
        return fields


@functools.cache
def operator_table():
    if not table.TABLE:
        for path in sorted((servers.TESTS / "operators" / "table").rglob("*.py")):
            runpy.run_path(path)
    return table.TABLE


def _damaged_file(message, rng):
    for _ in range(rng.choice((1, 2, 4))):
        damage_message(message, rng)
    return message.SerializeToString(deterministic=True)


def _convolutional_net(ws):
    ws.feed("filter", np.ones((2, 1, 3, 3), np.float32))
    ws.feed("two", np.ones(2, np.float32))
    net = caffe2_pb2.NetDef(external_output=["z"])
    net.op.add(type="Conv", input=["x", "filter", "two"], output=["y"]).arg.add(name="kernel", i=3)
    normalization = net.op.add(type="SpatialBN", input=["y", *["two"] * 4], output=["n"])
    normalization.arg.add(name="is_test", i=1)
    net.op.add(type="Relu", input=["n"], output=["z"])
    return net


class Tally:
    def __init__(self):
        self.outcomes = Counter()
        self.faults = []
        self.slowest = 0.0
        self.peak_bytes = 0

    def judge(self, case, send):
        """Gives whether the server answered at all."""
        start, outcome = time.monotonic(), None
        try:
            send()
        except (ob.Error, UntypedError) as error:
            outcome = error
        self.slowest = max(self.slowest, time.monotonic() - start)
        self.outcomes[type(outcome).__name__ if outcome else "result"] += 1
        # The quota is far below the cap, so running out of memory means that it was evaded.
        if type(outcome) in (UntypedError, ob.InternalError, ob.OutOfMemoryError):
            self.fault(case, f"{type(outcome).__name__}: {outcome}")
        return not str(outcome).startswith(("DEADLINE_EXCEEDED", "UNAVAILABLE"))

    def fault(self, case, text):
        self.faults.append(f"{case}: {text[:300]}")
        print(self.faults[-1], flush=True)


def soak(cases, request_share, seed=0, first=0):
    tally, numbers = Tally(), list(reversed(range(first, first + cases)))
    while numbers:  # a server that has hung or died is replaced, to find the other faults too
        with _capped_server() as (process, source):
            is_answering = True
            while numbers and is_answering:
                number = numbers.pop()
                subject, send = source.make(random.Random(f"{seed}/{number}"), request_share)
                is_answering = tally.judge(f"case {number}, {subject}", send)
                if is_answering and not source.is_canary_intact():
                    tally.fault(f"case {number}, {subject}", "the canary has changed")
                    break
                tally.peak_bytes = max(tally.peak_bytes, process.memory_info().rss)
    return tally


@contextlib.contextmanager
def _capped_server():
    with (
        tempfile.TemporaryDirectory() as data,
        servers.TeamServer(data, "--quota", QUOTA_BYTES) as server,
        grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel,
        server.connect("mutator") as client,
    ):
        server.token("other")
        process = psutil.Process(server.process.pid)
        cap = process.memory_info().vms + ADDRESS_SPACE_BYTES
        process.rlimit(resource.RLIMIT_AS, (cap, cap))
        yield process, Cases(client, channel, server.token("mutator"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--request-share", type=float, default=0.25, help="the rest are graphs")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    start = time.monotonic()
    tally = soak(**vars(parser.parse_args()))
    for outcome, count in tally.outcomes.most_common():
        print(f"{count:7,}  {outcome}")
    print(
        f"{len(tally.faults)} faults in {tally.outcomes.total():,} cases and "
        f"{time.monotonic() - start:.0f} s; the slowest answer took {tally.slowest:.1f} s, "
        f"and the server held at most {tally.peak_bytes >> 20} MiB between cases"
    )
    sys.exit(bool(tally.faults))


if __name__ == "__main__":
    main()
