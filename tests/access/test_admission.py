"""Every call of every service that the server lists, made by those who may not make it."""

import contextlib
import importlib
import pkgutil
import queue
import secrets
import urllib.parse

import grpc
import pytest
from google.protobuf import descriptor_pool
from grpc_reflection.v1alpha import reflection, reflection_pb2, reflection_pb2_grpc

import outboard as ob
from outboard_protocol import v1
from outboard_protocol.v1 import service_pb2 as pb
from outboard_protocol.v1.service_pb2_grpc import OutboardStub
from support.graphs import block, constant, registered

SERVICES = [
    service
    for module in pkgutil.iter_modules(v1.__path__, "outboard_protocol.v1.")
    if module.name.endswith("_pb2")
    for service in importlib.import_module(module.name).DESCRIPTOR.services_by_name.values()
]
METHODS = [method for service in SERVICES for method in service.methods]
REFLECTION = descriptor_pool.Default().FindServiceByName(reflection.SERVICE_NAME).methods[0]
LIST_SERVICES = reflection_pb2.ServerReflectionRequest(list_services="")

# A call that is not named here must refuse a reader.
OPEN_TO_READERS = {
    *("GetServerInfo", "ListOperators", "GetUser", "ListWorkspaces", "Transform"),
    *("OpenWorkspace", "DescribeWorkspace", "Fork", "Fetch", "FetchBlobs", "ListBlobs"),
    *("RegisterGraph", "DescribeGraph", "Run", "Hold", "LoadFunction", "ListFunctions"),
    *("GetModel", "ListModels", "ExportModel", "ListCheckpoints", "GetOverview"),
    *("GetJob", "ListJobs", "FetchJobResults", "CancelActivity"),
    *("Attend", "Settle", "Leave"),
}


def each(methods):
    return pytest.mark.parametrize("method", methods, ids=lambda method: method.name)


@pytest.fixture(scope="module")
def channel(team):
    with grpc.insecure_channel(team.address, [("grpc.enable_http_proxy", 0)]) as opened:
        yield opened


@pytest.fixture(scope="module")
def private(team):
    ws = team.connect("owner").workspace("private")
    ws.feed("secret", 7)
    team.token("reader")
    ws.share("reader", "read")
    team.token("caller")
    ws.share("caller", "call")
    team.token("application", is_application=True)
    ws.share("application", "write")
    return ws


def metadata(token, workspace):
    named = [("outboard-workspace", urllib.parse.quote(workspace, safe=""))]
    return named + ([("authorization", f"Bearer {token}")] if token else [])


@pytest.fixture
def refusal(channel, private):
    """Sends one empty message, and gives the reason and the text of the refusal."""

    def attempt(method, token, workspace="owner/private"):
        call = channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
        with pytest.raises(grpc.RpcError) as raised:
            list(call(iter([b""]), 30, metadata(token, workspace)))
        return dict(raised.value.trailing_metadata()).get("outboard-reason"), raised.value.details()

    return attempt


@pytest.fixture(scope="module")
def revoked(team):
    # A worker may come back to this module, so each setup needs users of its own.
    removed, rotated = (f"{name}-{secrets.token_hex(4)}" for name in ("removed", "rotated"))
    tokens = [team.token(removed), team.token(rotated)]
    for token in tokens:
        ob.connect(team.address, token).close()
    with team.users() as users:
        users.remove(removed)
        users.rotate(rotated)
    return tokens


def test_these_are_all_the_services_but_health_and_inference(team, channel):
    stub = reflection_pb2_grpc.ServerReflectionStub(channel)
    (answer,) = stub.ServerReflectionInfo(iter([LIST_SERVICES]), 30, metadata(team.token("x"), "w"))
    listed = {service.name for service in answer.list_services_response.service}
    tested = {reflection.SERVICE_NAME, *(service.full_name for service in SERVICES)}
    assert listed - tested == {"grpc.health.v1.Health", "inference.GRPCInferenceService"}


@each([*METHODS, REFLECTION])
def test_a_missing_wrong_or_revoked_token_is_refused(refusal, revoked, method):
    for token in [None, "ob_wrong", *revoked]:
        assert refusal(method, token)[0] == "UNAUTHENTICATED"


@each(METHODS)
def test_a_stranger_cannot_tell_a_private_workspace_from_none(team, refusal, method):
    for token in (team.token("stranger"), team.token("root", is_admin=True)):
        for path in ("owner/private", "owner/privat", "nobody/private"):
            expected = ("WORKSPACE_NOT_FOUND", f"no workspace '{path}' is shared with you")
            assert refusal(method, token, path) == expected


@each([method for method in METHODS if method.name not in OPEN_TO_READERS])
def test_a_reader_cannot_change_anything(team, refusal, method):
    assert refusal(method, team.token("reader"))[0] == "PERMISSION_DENIED"


@each(METHODS)
def test_a_call_grant_opens_none_of_them(team, refusal, method):
    reason, text = refusal(method, team.token("caller"))
    assert reason == "PERMISSION_DENIED"
    assert "only to call" in text


@each(METHODS)
def test_an_application_is_refused_whatever_it_owns_or_is_granted(team, refusal, method):
    for path in ("owner/private", "application/own", ""):
        reason, text = refusal(method, team.token("application"), path)
        assert reason == "PERMISSION_DENIED"
        assert "is an application" in text


def test_a_call_grant_is_listed_to_the_owner_alone(team, private):
    assert private.grants()["caller"] == "call"
    assert team.connect("caller").workspaces() == []


@pytest.mark.parametrize("path", ["../x", "owner/../x", "/etc/x", "owner/", "a\0b", "./x", ""])
def test_a_path_is_not_a_workspace(team, refusal, path):
    (method,) = (method for method in METHODS if method.name == "OpenWorkspace")
    assert refusal(method, team.token("owner"), path)[0] == "INVALID_ARGUMENT"


@contextlib.contextmanager
def open_stream(method, token):
    """Gives a function that sends a request and waits for what comes next."""
    requests = queue.SimpleQueue()
    answers = method(iter(requests.get, None), 30, metadata(token, "w"))
    try:
        yield lambda request: requests.put(request) or next(answers)
    finally:
        requests.put(None)
        answers.cancel()


def test_revocation_reaches_open_streams(team, channel, ada):
    handle = registered(ada.workspace("w"), block("", [constant("@y", 1)], "")).handle
    step, token = pb.RunRequest(step={"handle": handle}), team.token(ada.user)
    reflect = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo
    with (
        open_stream(OutboardStub(channel).Run, token) as run,
        open_stream(OutboardStub(channel).Hold, token) as hold,
        open_stream(reflect, token) as describe,
        team.users() as users,
    ):
        assert not run(step).HasField("failure")
        hold(pb.HoldRequest(session="s"))
        describe(LIST_SERVICES)
        users.remove(ada.user)
        assert run(step).failure.reason == pb.REASON_UNAUTHENTICATED
        for send, request in [(hold, pb.HoldRequest(released=[1])), (describe, LIST_SERVICES)]:
            with pytest.raises(grpc.RpcError, match="revoked"):
                send(request)


def test_revocation_refuses_an_upload_that_had_begun(team, channel, ada):
    ada.workspace("w")

    def requests():
        yield pb.FeedRequest(name="x", spec={"dtype": "DTYPE_UINT8", "shape": [1]})
        ada.workspaces()  # by now the server has admitted the upload
        with team.users() as users:
            tokens.append(users.rotate(ada.user))
        yield pb.FeedRequest(data=b"1")

    tokens = [team.token(ada.user)]
    with pytest.raises(grpc.RpcError, match="revoked"):
        OutboardStub(channel).Feed(requests(), 30, metadata(tokens[0], "w"))
    with ob.connect(team.address, tokens[1]) as again:
        assert again.workspace("w").blobs() == {}
