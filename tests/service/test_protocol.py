"""What a client in another language could send."""

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import outboard as ob
from outboard_protocol import errors, graph, limits
from outboard_protocol.graph import EncodedGraph
from outboard_protocol.v1 import graph_pb2
from outboard_protocol.v1 import service_pb2 as pb
from outboard_protocol.v1.service_pb2_grpc import OutboardStub
from support.graphs import block, constant, endless_loop, op, registered


def floats(*shape):
    return graph_pb2.TensorSpec(dtype=graph_pb2.DTYPE_FLOAT32, shape=shape)


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as opened:
        yield opened


@pytest.fixture
def call(channel, server, ws):
    def call(method, request, timeout=None, **metadata):
        fields = {"authorization": f"Bearer {server.token}", "outboard-workspace": ws.name}
        fields |= {key.replace("_", "-"): value for key, value in metadata.items()}
        request = iter(request) if isinstance(request, list) else request
        answer = getattr(OutboardStub(channel), method)(request, timeout, list(fields.items()))
        return list(answer) if isinstance(answer, grpc.Call) else answer

    return call


def refusal(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as raised:
        call(*arguments, **options)
    return dict(raised.value.trailing_metadata()).get("outboard-reason"), raised.value.details()


def test_health_needs_no_token_and_reflection_works_with_one(channel, server):
    for service in ("", "outboard.v1.Outboard"):
        answer = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service=service)
        )
        assert answer.status == answer.SERVING
    request = reflection_pb2.ServerReflectionRequest(file_containing_symbol="outboard.v1.Outboard")
    (answer,) = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(
        iter([request]), metadata=[("authorization", f"Bearer {server.token}")]
    )
    assert answer.file_descriptor_response.file_descriptor_proto


def test_operators_are_listed_with_documentation(client):
    (gather,) = (o for o in client.operators() if (o.domain, o.name) == ("onnx", "Gather"))
    assert gather.signature == "(x, indices; axis: int = 0)"
    assert "np.take" in gather.documentation


def test_every_reason_has_an_error_class():
    assert {f"REASON_{reason}" for reason in errors.BY_REASON} == set(pb.Reason.keys()[1:])


@pytest.mark.parametrize(
    "method", list(pb.DESCRIPTOR.services_by_name["Outboard"].methods), ids=lambda m: m.name
)
def test_every_call_checks_the_protocol(call, method):
    request = [] if method.client_streaming else getattr(pb, method.input_type.name)()
    reason, message = refusal(call, method.name, request, outboard_protocol="2")
    assert reason == "PROTOCOL"
    assert "protocol '2' and the server 1" in message


def test_data_may_be_cut_anywhere(ws, call):
    data = np.float32([1, 2, 3]).tobytes()
    pieces = [pb.FeedRequest(data=data[k : k + 5]) for k in range(0, 12, 5)]
    call("Feed", [pb.FeedRequest(name="x", spec=floats(3)), *pieces])
    assert ws.fetch("x").tolist() == [1, 2, 3]


def test_any_byte_but_zero_is_true(ws):
    ws.feed("x", np.uint8([0, 2, 255]).view(bool))
    assert ws.function(lambda: (ws["x"] & True).sum())() == 2


@pytest.mark.parametrize(
    ("fields", "reason", "message"),
    [
        ({"spec": floats(3), "data": bytes(11)}, "INVALID_ARGUMENT", "ended after 11 of the 12"),
        ({"spec": floats(3), "data": bytes(13)}, "INVALID_ARGUMENT", "more bytes arrived"),
        ({"spec": floats(-1)}, "SHAPE", "negative"),
        ({"spec": floats(2**62, 2**62, 0)}, "LIMIT_EXCEEDED", "elements"),
        ({"spec": floats(2**45)}, "OUT_OF_MEMORY", "bytes"),
        ({}, "DTYPE", "0 is not the number"),
        ({"name": "ü" * 20_000}, "LIMIT_EXCEEDED", "longer than 1024 characters"),
    ],
)
def test_a_bad_upload_changes_nothing(ws, call, fields, reason, message):
    ws.feed("x", 5)
    got_reason, got_message = refusal(call, "Feed", [pb.FeedRequest(**{"name": "x"} | fields)])
    assert got_reason == reason
    assert message in got_message
    assert ws.fetch("x") == 5


@pytest.mark.parametrize("size", [3, 5])
def test_a_step_with_the_wrong_number_of_bytes_does_not_run(ws, call, size):
    handle = registered(ws, block("x", [op("@x", "Identity", "x")], "")).handle
    request = pb.RunRequest(step={"handle": handle, "feeds": [floats()]}, data=bytes(size))
    assert refusal(call, "Run", [request])[0] == "INVALID_ARGUMENT"
    assert ws.blobs() == {}


def unbundled(responses):
    return [answer for response in responses for answer in (response, *response.more)]


def test_bundled_steps_run_and_fail_one_by_one(ws, call):
    handle = registered(ws, block("x", [op("y", "Neg", "x")], "y")).handle
    lengths = [1, 0, 3, 2, 100_000, 1]
    steps = [{"handle": handle, "feeds": [floats(length)]} for length in lengths]
    steps[3]["handle"] = "?"
    data = np.arange(sum(lengths), dtype=np.float32)
    request = pb.RunRequest(step=steps[0], more=steps[1:], data=data.tobytes())
    answers = unbundled(call("Run", [request]))
    expected = [(-part).tobytes() for part in np.split(data, np.cumsum(lengths)[:-1])]
    assert [answer.data for answer in answers] == [*expected[:3], b"", *expected[4:]]
    assert answers[3].failure.reason == pb.REASON_GRAPH_NOT_FOUND


def test_a_bundle_may_hold_more_steps_than_the_server_reads_ahead(ws, call):
    step = {"handle": registered(ws, block("", [constant("y", 7, np.uint8)], "y")).handle}
    answers = unbundled(call("Run", [pb.RunRequest(step=step, more=[step] * 999)]))
    assert [answer.data for answer in answers] == [b"\x07"] * 1000


@pytest.mark.parametrize(
    ("request_", "reason"),
    [
        ({"step": {}, "more": [{}] * 1024}, "LIMIT_EXCEEDED"),
        ({"step": {"feeds": [{}] * 16_385}}, "LIMIT_EXCEEDED"),
        ({"step": {}, "more": [{"feeds": [{}] * 9000}] * 2}, "LIMIT_EXCEEDED"),
        ({"more": [{}]}, "INVALID_ARGUMENT"),
        ({"cancel": True, "more": [{}]}, "INVALID_ARGUMENT"),
    ],
)
def test_a_bundle_past_the_limits_or_without_a_first_step_is_refused(call, request_, reason):
    assert refusal(call, "Run", [pb.RunRequest(**request_)])[0] == reason


@pytest.mark.parametrize("size", [1, 100_000])
def test_a_step_that_only_read_is_never_run_again_on_later_state(ws, call, size):
    ws.feed("x", np.ones(size, np.float32))
    bodies = block("", [], "@x"), block("", [op("@x", "Add", "@x @x")], "")
    read, double = (
        pb.RunRequest(
            step={"handle": registered(ws, body).handle, "call": {"lane": "a", "number": number}}
        )
        for number, body in enumerate(bodies)
    )
    call("Run", [read, double])
    again, _ = call("Run", [read, double])
    if size == 1:
        assert again.data == np.float32(1).tobytes()
    else:
        assert again.failure.reason == pb.REASON_RESULT_LOST
    assert ws.fetch("x")[0] == 2


def test_steps_that_came_alone_are_answered_alone(ws, call):
    step = {"handle": registered(ws, block("", [constant("y", 7, np.uint8)], "y")).handle}
    responses = call("Run", [pb.RunRequest(step=step)] * 50)
    assert [len(response.more) for response in responses] == [0] * 50


@pytest.mark.parametrize("size", [7, 9])
def test_a_bundle_with_the_wrong_number_of_bytes_stops_at_that_step(ws, call, size):
    ws.feed("count", np.float32(0))
    body = block("x", [constant("one", 1, np.float32), op("@count", "Add", "@count one")], "")
    step = {"handle": registered(ws, body).handle, "feeds": [floats()]}
    request = pb.RunRequest(step=step, more=[step], data=bytes(size))
    assert refusal(call, "Run", [request])[0] == "INVALID_ARGUMENT"
    assert ws.fetch("count") == 1


def test_a_failed_step_leaves_the_stream_open(ws, call):
    handle = registered(ws, block("", [constant("y", 7, np.uint8)], "y")).handle
    steps = [{"handle": "?"}, {"handle": handle, "after_success": True}, {"handle": handle}]
    answers = call("Run", [pb.RunRequest(step=step) for step in steps])
    assert [(answer.failure.reason, answer.data) for answer in answers] == [
        (pb.REASON_GRAPH_NOT_FOUND, b""),
        (pb.REASON_CANCELLED, b""),
        (pb.REASON_UNSPECIFIED, b"\7"),
    ]


def test_the_deadline_of_a_call_and_a_cancel_message_stop_a_run(ws, call):
    ws.feed("count", 0)
    step = pb.RunRequest(step={"handle": registered(ws, endless_loop()).handle})
    with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
        call("Run", [step], timeout=0.3)
    answers = call("Run", [step, step, pb.RunRequest(cancel=True)])
    assert [answer.failure.reason for answer in answers] == [pb.REASON_CANCELLED] * 2
    assert ws.fetch("count") == 0


def nested(depth):
    inner = block("", [], "x")
    for _ in range(depth):
        inner = block(
            "", [op("y", "If", "x", then_branch=inner, else_branch=block("", [], "x"))], "y"
        )
    return block("x", inner.nodes, "y")


@pytest.mark.parametrize(
    ("nodes", "error", "message"),
    [
        (
            [op("y", "Matmull", "x x")],
            ob.GraphError,
            "no operator 'Matmull'; did you mean 'MatMul'",
        ),
        ([op("y", "torch.Add", "x x")], ob.GraphError, "no domain 'torch'"),
        (
            [op("y", "Softmax", "x", axes=1)],
            ob.GraphError,
            "no attribute 'axes'; did you mean 'axis'",
        ),
        ([op("y", "Softmax", "x", axis=0.5)], ob.GraphError, "must be int, not 0.5"),
        ([op("y", "Concat", "x")], ob.GraphError, "attribute 'axis' is missing"),
        ([op("y", "Concat", "x _", axis=0)], ob.GraphError, "has no name"),
        ([op("y", "Add", "x")], ob.GraphError, "input 'b' is missing"),
        ([op("y", "Neg", "x x")], ob.GraphError, "got 2 inputs"),
        ([op("y z", "Neg", "x")], ob.GraphError, r"gives 1 output\(s\), not 2"),
        ([op("y", "Neg", "z"), op("z", "Neg", "y")], ob.GraphError, "'z' is read before"),
        ([], ob.GraphError, "'y' is read before"),
        ([op("@", "Neg", "x")], ob.InvalidArgumentError, "cannot be empty"),
        ([op("y", "Neg", "@" + "𝒙" * 20_000)], ob.LimitError, "20,000 characters"),  # noqa: RUF001
        ([op("y", "𝒙" * 20_000, "x")], ob.GraphError, "no operator"),  # noqa: RUF001
        ([op("y", "Neg", "x")] * (limits.MAX_GRAPH_NODES + 1), ob.LimitError, "200,000 operators"),
        (nested(17).nodes, ob.LimitError, "nest only 16"),
        (nested(40).nodes, ob.GraphError, "nests at most 16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_graph_is_refused(ws, nodes, error, message):
    with pytest.raises(error, match=message):
        registered(ws, block("x", nodes, "y"))(1.0)
    assert registered(ws, nested(16))(True) == [True]


def test_a_graph_that_is_not_one_or_too_large_is_refused(ws, call):
    with pytest.raises(ob.GraphError, match="not a Graph"):
        ws._remote.register(EncodedGraph(b"\xff" * 9, []))
    with pytest.raises(ob.GraphError, match="constant 0 was not uploaded"):
        ws._remote.register(graph.encode(block("", [constant("y", 1)], "y"))._replace(constants=[]))
    with pytest.raises(ob.GraphError, match="has 1 inputs, and got 0"):
        registered(ws, block("x", [], "x"))()
    assert (
        refusal(call, "RegisterGraph", [pb.GraphUpload(graph_bytes=2**63)])[0] == "LIMIT_EXCEEDED"
    )
