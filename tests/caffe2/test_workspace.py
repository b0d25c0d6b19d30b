"""Workspaces, running nets, devices and the Predictor."""

import numpy as np
import pytest
from google.protobuf import text_format

import outboard as ob
from outboard.caffe2 import _state, _translation, caffe2_pb2, core, workspace
from outboard_protocol.v1 import graph_pb2
from support.servers import run_python

pytestmark = pytest.mark.usefixtures("caffe2")

CPU, GPU = core.DeviceOption(caffe2_pb2.CPU), core.DeviceOption(caffe2_pb2.CUDA)


def doubler():
    workspace.FeedBlob("x", 1.0)
    net = core.Net("doubler")
    net.Add(["x", "x"], "x")
    return net


def test_blobs_are_fed_listed_fetched_and_reset():
    workspace.FeedBlob(core.BlobReference("a"), np.arange(3, dtype=np.int32))
    workspace.blobs["b"] = np.eye(2)
    workspace.CreateBlob("a")
    workspace.CreateBlob("c")
    assert workspace.Blobs() == list(workspace.blobs) == ["a", "b", "c"]
    assert [x.dtype for x in workspace.FetchBlobs(["a", "b"])] == [np.int32, np.float64]
    workspace.CreateNet(doubler())
    workspace.ResetWorkspace()
    assert (workspace.Blobs(), workspace.Nets(), "a" in workspace.blobs) == ([], [], False)
    with pytest.raises(RuntimeError, match="no blob 'a'"):
        workspace.FetchBlob("a")


def test_a_named_workspace_is_the_servers(ws):
    ws.feed("shared", np.arange(2))
    workspace.FeedBlob("mine", 1)
    with pytest.raises(ob.WorkspaceNotFoundError, match="create_if_missing"):
        workspace.SwitchWorkspace("never made")
    workspace.SwitchWorkspace(ws.name)
    assert (workspace.CurrentWorkspace(), workspace.Blobs()) == (ws.name, ["shared"])
    assert {"default", ws.name} <= set(workspace.Workspaces())
    with workspace.WorkspaceGuard("default"):
        assert workspace.Blobs() == ["mine"]
    assert workspace.CurrentWorkspace() == ws.name


def test_a_scratch_workspace_leaves_nothing(client):
    workspace.FeedBlob("x", 1)
    before = client.workspaces()
    with workspace.ScratchWorkspace():
        assert workspace.Blobs() == []
        workspace.FeedBlob("x", 2)
    assert (workspace.FetchBlob("x"), client.workspaces()) == (1, before)


SCRIPT = """
import os, sys
from outboard.caffe2 import workspace
print(workspace.Blobs(), flush=True)
workspace.FeedBlob("x", 7)
if os.fork() == 0:
    sys.exit()
os.wait()
print(workspace.FetchBlob("x"))
"""


def test_the_default_workspace_is_private_and_ends_with_its_process(server, client):
    workspace.FeedBlob("x", 1)
    before = client.workspaces()
    assert run_python(SCRIPT, env=server.environment) == "[]\n7\n"
    assert (workspace.FetchBlob("x"), client.workspaces()) == (1, before)


def test_without_an_address_a_private_server_starts():
    assert run_python(SCRIPT) == "[]\n7\n"


def test_a_created_net_runs_as_it_was():
    net = doubler()
    with pytest.raises(ob.NotFoundError, match="call CreateNet first"):
        workspace.RunNet(net)
    workspace.CreateNet(net)
    net.Negative("x", "x")
    workspace.RunNet(net.Name(), num_iter=5)
    workspace.RunNet(net, num_iter=0)
    assert workspace.FetchBlob("x") == 32
    with pytest.raises(ob.InvalidArgumentError, match="overwrite=True"):
        workspace.CreateNet(net)
    workspace.CreateNet(net, overwrite=True)
    workspace.RunNet(net)
    assert workspace.FetchBlob("x") == -64


def test_a_net_that_the_server_has_forgotten_is_sent_again():
    net = doubler()
    workspace.CreateNet(net)
    handles = _state.current().workspace.remote.handles
    handles.update(dict.fromkeys(handles, "0" * 64))
    workspace.RunNet(net, 2)
    assert workspace.FetchBlob("x") == 4


def test_a_failure_names_its_operator_and_changes_nothing():
    net = doubler()
    net.Add([net.Const([1.0, 2.0]), net.Const([1.0, 2.0, 3.0])], "y")
    place = rf"Add at test_workspace.py:\d+ \(operator 3 of '{net.Name()}'\)"
    with pytest.raises(ob.ShapeError, match=place):
        workspace.RunNetOnce(net)
    workspace.CreateNet(net)
    assert workspace.RunNet(net, allow_fail=True) is False
    assert (workspace.Blobs(), workspace.FetchBlob("x")) == (["x"], 1)


def test_an_unknown_operator_or_argument_is_refused_by_name():
    assert (core.IsOperator("Relu"), core.IsOperator("Rellu")) == (True, False)
    with pytest.raises(ob.GraphError, match="no operator 'Rellu'; did you mean 'Relu'"):
        workspace.RunOperatorOnce(core.CreateOperator("Rellu", "x", "y"))
    with pytest.raises(ob.GraphError, match="no attribute 'slope'"):
        workspace.RunOperatorOnce(core.CreateOperator("Relu", "x", "y", slope=2))


@pytest.mark.parametrize(
    "value",
    [np.array(True), np.array([2**60 + 1]), np.int32([[1], [2]]), np.float32(0.1), np.int32([])],
)
def test_a_constant_keeps_its_dtype_and_shape(value):
    net = core.Net("constant")
    blob = net.Const(value)
    workspace.RunNetOnce(net)
    np.testing.assert_array_equal(workspace.FetchBlob(blob), value, strict=True)


def test_a_seeded_net_starts_its_stream_when_it_is_created():
    net = core.Net("seeded")
    net.UniformFill([], "a", shape=[4])
    net.UniformFill([], "b", shape=[4], random_seed=1)
    net.Proto().device_option.random_seed = 0

    def two_runs():
        workspace.CreateNet(net, overwrite=True)
        return [workspace.RunNet(net) and workspace.FetchBlobs("ab") for _ in range(2)]

    draws = two_runs()
    assert len(np.unique(draws)) == 16
    np.testing.assert_array_equal(two_runs(), draws)


@pytest.mark.parametrize(
    ("of_net", "of_operators", "chosen"),
    [
        (None, [None, None], ""),
        (None, [caffe2_pb2.DeviceOption()] * 2, "cpu"),
        (GPU, [None, GPU], "cuda:0"),
        (GPU, [None, CPU], ""),
        (None, [None, CPU], ""),
        (caffe2_pb2.DeviceOption(random_seed=1), [None, None], ""),
    ],
)
def test_a_net_runs_on_the_device_that_all_its_operators_name(of_net, of_operators, chosen):
    operators = [core.CreateOperator("Relu", "x", "x", device_option=o) for o in of_operators]
    net = caffe2_pb2.NetDef(op=operators, device_option=of_net)
    encoded = _translation.translate([net], ["cuda:0", "cpu"], [], [])
    assert graph_pb2.Graph.FromString(encoded.serialized).device == chosen


def test_each_device_runs_and_a_missing_one_is_an_error(client):
    assert workspace.has_gpu_support == (client.device != "cpu")
    for option in [CPU, GPU][: 1 + workspace.NumGpuDevices()]:
        with core.DeviceScope(option):
            workspace.RunNetOnce(doubler())
        assert workspace.FetchBlob("x") == 2
    net = doubler()
    net.Relu("x", "x", device_option=core.DeviceOption(caffe2_pb2.CUDA, 99))
    with pytest.raises(ob.DeviceError, match="no cuda:99"):
        workspace.RunNetOnce(net)
    with pytest.raises(ob.DeviceError, match="not supported"):
        workspace.FeedBlob("x", 1, core.DeviceOption(caffe2_pb2.HIP))


def test_shapes_and_types_are_inferred_without_running():
    net = core.Net("shapes")
    net.LT([net.Add(["x", "w"], "sum"), "w"], "less")
    workspace.FeedBlob("w", np.ones(3, np.float32))
    shapes, types = workspace.InferShapesAndTypes([net], {"x": [5, 1]})
    assert shapes == {"x": [5, 1], "w": [3], "sum": [5, 3], "less": [5, 3]}
    assert (types["sum"], types["less"]) == (core.DataType.FLOAT, core.DataType.BOOL)
    assert workspace.Blobs() == ["w"]


def saved_on_windows(encoding):
    return lambda net: ("\ufeff" + str(net).replace("\n", "\r\n")).encode(encoding)


@pytest.mark.parametrize(
    "save",
    [
        lambda net: net,
        caffe2_pb2.NetDef.SerializeToString,
        text_format.MessageToString,
        saved_on_windows("utf-8"),
        saved_on_windows("utf-16-le"),
    ],
)
def test_a_predictor_has_a_workspace_of_its_own(client, save):
    init, predict = core.Net("init"), core.Net("predict")
    init.Const([2.0, 3.0], "w")
    predict.AddExternalOutput(predict.Mul(["x", "w"], "y"))
    before = client.workspaces()
    predictor = workspace.Predictor(save(init.Proto()), save(predict.Proto()))
    np.testing.assert_array_equal(predictor.run([np.float32([1, 2])]), [[2, 6]])
    np.testing.assert_array_equal(predictor.run({"x": np.float32([[3, 4]])}), [[[6, 12]]])
    with pytest.raises(ob.InvalidArgumentError, match="no input 'data'"):
        predictor.run({"data": 1.0})
    assert workspace.Blobs() == []
    del predictor
    with workspace.ScratchWorkspace():  # opening any workspace clears the dropped ones
        pass
    assert client.workspaces() == before


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved: saved[:-1], "neither a whole binary NetDef"),
        (lambda saved: b"", "no external outputs"),
        (lambda saved: "predict_net.pb", "contents, not its name"),
    ],
)
def test_a_predictor_refuses_what_is_not_a_whole_net(damage, message):
    net = core.Net("predict")
    net.AddExternalOutput(net.Relu("x", "y"))
    with pytest.raises(ob.InvalidArgumentError, match=message):
        workspace.Predictor(b"", damage(net.Proto().SerializeToString()))
