"""What a caller may learn and do through KServe's protocol, and who pays for it."""

import contextlib
import queue
import re
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import outboard as ob
from outboard_protocol.v1.monitoring_pb2 import GetOverviewRequest
from outboard_protocol.v1.monitoring_pb2_grpc import MonitoringStub
from support.jobs import eventually
from support.kserve import Application, request
from support.onnx_models import normal, parse, save
from support.servers import TeamServer

X = normal(3, 64)


def test_a_stranger_cannot_tell_a_missing_workspace_from_a_forbidden_one(ada, shop, served):
    served.function(lambda x: -x).save("f", X)
    message = request(f"ada/{served.name}/f", {"x": X})
    shop.send(message)
    served.unshare("shop")
    forbidden = shop.refusal(message)
    ada.delete_workspace(served.name)
    assert shop.refusal(message) == forbidden
    assert forbidden[0] == "NOT_FOUND"


@pytest.mark.parametrize("name", ["", "f", "/f", "ada//f", "Ada/{}/f", "ada/{}/", "ada/{}/g"])
def test_a_wrong_name_is_not_found(shop, served, name):
    served.function(lambda x: -x).save("f", X)
    assert shop.refusal(request(name.format(served.name), {"x": X}))[0] == "NOT_FOUND"


def test_a_function_that_assigns_is_refused_even_to_its_owner(owner, shop, served):
    served.feed("secret", np.float32(0))

    @served.function
    def count(x):
        served["secret"] += 1
        return x

    count.save("count", X)
    name = f"ada/{served.name}/count"
    for application in (owner, shop):
        status, text = application.refusal(request(name, {"x": X}))
        assert status == "PERMISSION_DENIED"
        assert "assigns blobs" in text
        assert not application.call("ModelReady", name=name).ready
    assert served.fetch("secret") == 0


def test_a_caller_cannot_replace_quantised_weights_or_statistics(shop, served, tmp_path):
    text = """m (float[n, 64] x, int8[64, 2] q, float scale, float[2] mean, float[2] var) => (y) {
        w = DequantizeLinear(q, scale)
        h = MatMul(x, w)
        y = BatchNormalization(h, gain, bias, mean, var)
    }"""
    ones = np.ones(2, np.float32)
    stored = {"q": np.ones((64, 2), np.int8), "scale": np.ones((), np.float32), "mean": ones}
    served.load_onnx(save(parse(text, **stored, var=ones, gain=ones, bias=ones), tmp_path / "m"))
    name = f"ada/{served.name}/m"
    assert shop.infer(name, x=X)["y"].shape == (3, 2)
    for default, value in stored.items():
        assert shop.refusal(request(name, {"x": X, default: value})) == (
            "INVALID_ARGUMENT", f"there is no input '{default}'; the inputs are 'x'",
        )  # fmt: skip


def test_ending_a_grant_stops_a_call_that_is_running(team, shop, served):
    endless = served.function(lambda x: ob.while_loop(lambda y: y > 0, lambda y: y * 1, x))
    endless.save("endless", np.float32(1))
    message = request(f"ada/{served.name}/endless", {"x": np.array(1, np.float32)})
    overview = MonitoringStub(shop.channel).GetOverview
    with ThreadPoolExecutor(1) as pool:
        refusal = pool.submit(shop.refusal, message)
        admin = [("authorization", f"Bearer {team.token('root', is_admin=True)}")]
        eventually(lambda: overview(GetOverviewRequest(), 30, admin).calls)
        served.unshare("shop")
        assert refusal.result()[0] == "NOT_FOUND"


def test_a_callers_errors_show_no_blobs_names_or_contents(ada, owner, shop, served):
    other = ada.workspace(f"secret-{served.name}")
    other.feed("w", np.float32(1))
    for name, value in {"secret": X, "secret_index": np.int64(31337), "secret_gone": X}.items():
        served.feed(name, value)
    functions = {
        "shape": lambda x: x @ served["secret"].T,
        "index": lambda x: x[served["secret_index"]],
        "gone": lambda x: x + served["secret_gone"].sum(),
        "foreign": lambda x: x * other["w"],
    }
    for name, function in functions.items():
        served.function(function).save(name, X)
    served.delete("secret_gone")
    other.delete("w")
    for name in functions:
        message = request(f"ada/{served.name}/{name}", {"x": X[:, :5]})
        (status, whole), (same, text) = owner.refusal(message), shop.refusal(message)
        assert same == ("PERMISSION_DENIED" if name == "foreign" else status)
        assert any(word in whole for word in ("secret", "31337", "test_rights"))
        with contextlib.suppress(grpc.RpcError):
            text += str(shop.call("ModelMetadata", name=message.model_name))
        assert not any(word in text for word in ("secret", "31337", "test_rights"))


def test_a_served_function_reads_only_what_its_author_may(ada, team, shop, served):
    data = ada.workspace(f"data-{served.name}")
    data.feed("w", np.float32(2))
    with team.connect("author") as author:
        data.share("author")
        data.share("shop")
        served.share("author", "write")
        lent, ws = (author.workspace(f"ada/{each.name}") for each in (data, served))
        ws.function(lambda x: x * lent["w"]).save("scale", X)
    path = f"ada/{served.name}/scale"
    np.testing.assert_array_equal(shop.infer(path, x=X)["output"], 2 * X)
    data.unshare("author")
    assert shop.refusal(request(path, {"x": X}))[0] == "PERMISSION_DENIED"


def test_a_caller_is_told_what_it_can_mend(ada, shop, served):
    other = ada.workspace(f"secret-{served.name}")
    other.feed("w", np.float32(1))
    served.feed("secret", X)

    @served.function
    def project(x):
        ob.check(x < 100, "x must be below 100")
        return x @ served["secret"].T

    project.save("f", X)
    served.function(lambda x: x * other["w"]).save("g", X)

    def refusal(name, x):
        status, text = shop.refusal(request(f"ada/{served.name}/{name}", {"x": x}))
        assert not any(word in text for word in ("secret", "test_rights"))
        return f"{status}: {text}"

    assert refusal("f", X + 200) == "ABORTED: a check of the model failed: x must be below 100"
    assert "'x' is [3, 5] and was [3, 64] when the function was saved" in refusal("f", X[:, :5])
    assert re.match("PERMISSION_DENIED.*reads a workspace that is not shared", refusal("g", X))


def test_the_caller_pays_for_the_request_and_the_answer(team, served):
    served.function(lambda x: x.sum()).save("sum", X)
    served.function(lambda x: ob.broadcast_to(x.sum(), (8 << 20,))).save("spread", X)
    with Application(team.address, team.token("small", memory_quota=16 << 20)) as small:
        served.share("small", "call")
        path = f"ada/{served.name}"
        for name, rows in [("sum", 80_000), ("spread", 1)]:
            message = request(f"{path}/{name}", {"x": np.ones((rows, 64), np.float32)})
            status, text = small.refusal(message)
            assert status == "RESOURCE_EXHAUSTED"
            assert "small's memory quota" in text
        # Two bytes on the wire would become a whole message in memory.
        send = small.channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
            send(b"\x2a\x00" * 200_000, 30, small.metadata)
        for _ in range(10):  # Together these are past the quota, so each has given all back.
            assert small.infer(f"{path}/sum", x=np.ones((10_000, 64), np.float32))["output"]


def test_nothing_is_read_without_a_token_and_stalled_probes_hold_up_no_others(team):
    never = queue.SimpleQueue()
    with Application(team.address, None) as anyone:

        def stalled(path):
            return anyone.channel.stream_unary(path).future(iter(never.get, None), 30)

        probes = [stalled("/grpc.health.v1.Health/Check") for _ in range(4)]
        for path in ("/inference.GRPCInferenceService/ModelInfer", "/outboard.v1.Outboard/Fetch"):
            assert stalled(path).code().name == "UNAUTHENTICATED"
        answer = health_pb2_grpc.HealthStub(anyone.channel).Check(
            health_pb2.HealthCheckRequest(), 30
        )
        assert answer.status == answer.SERVING
        for _ in range(len(probes) + 2):
            never.put(None)


def test_reflection_describes_the_service(shop):
    stub = reflection_pb2_grpc.ServerReflectionStub(shop.channel)
    question = reflection_pb2.ServerReflectionRequest(
        file_containing_symbol="inference.GRPCInferenceService"
    )
    (answer,) = stub.ServerReflectionInfo(iter([question]), 30, shop.metadata)
    assert b"raw_input_contents" in answer.file_descriptor_response.file_descriptor_proto[0]


def test_a_server_that_cannot_read_its_users_is_live_but_not_ready(tmp_path):
    with TeamServer(tmp_path / "data") as team, Application(team.address, None) as anyone:
        team.connect("ada")
        (team.data / "users.sqlite").write_bytes(b"damaged" * 1000)
        eventually(lambda: not anyone.call("ServerReady").ready)
        assert anyone.call("ServerLive").live
