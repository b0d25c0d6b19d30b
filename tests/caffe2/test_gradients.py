"""AddGradientOperators: which blobs get gradients, under what names, and their values."""

import numpy as np
import pytest

import outboard as ob
from outboard.caffe2 import caffe2_pb2, core, workspace

pytestmark = pytest.mark.usefixtures("caffe2")

X = np.array([0.5, -1.0, 2.0], np.float32)
W = np.array([3.0, 0.25, -2.0], np.float32)


@pytest.fixture
def net(caffe2):
    workspace.FeedBlob("x", X)
    workspace.FeedBlob("w", W)
    return core.Net("net")


def check(net, **expected):
    workspace.RunNetOnce(net)
    for name, value in expected.items():
        np.testing.assert_allclose(workspace.FetchBlob(name), value, 1e-5, 1e-6, err_msg=name)


def test_the_map_names_every_blob_on_the_way(net):
    net.Cos("x", "unused")
    net.Mul(["x", "w"], "h").Sin([], "loss")
    gradients = net.AddGradientOperators(["loss"])
    assert gradients == {"x": "x_grad", "w": "w_grad", "h": "h_grad", "loss": "loss_autogen_grad"}
    check(net, loss_autogen_grad=[1, 1, 1], h_grad=np.cos(X * W), x_grad=W * np.cos(X * W))


def test_fan_out_and_several_losses_add_up(net):
    first = net.Mul(["x", "x"], "first")
    second = net.Mul([first, "w"], "second")
    workspace.FeedBlob("seed", X)
    gradients = net.AddGradientOperators({first: None, second: "seed"})
    assert (gradients[first], gradients[second]) == ("first_grad", "seed")
    check(net, first_grad=1 + W * X, x_grad=2 * X * (1 + W * X), w_grad=X**3)


def test_a_blob_changed_in_place_has_the_gradient_of_its_earliest_version(net):
    net.Sqr("x", "x")
    net.Mul(["x", "w"], "x")
    net.Sin("x", "x")
    assert net.AddGradientOperators("x")["x"] == "x_grad"
    slope = np.cos(X * X * W)
    check(net, x=np.sin(X * X * W), x_grad=2 * X * W * slope, w_grad=X * X * slope)


def test_a_version_off_the_path_does_not_count(net):
    net.Sin("x", "unused")
    net.Exp("w", "x")
    net.Sqr("x", "loss")
    net.Cos("w", "x")
    net.AddGradientOperators(["loss"])
    check(net, x_grad=2 * np.exp(W), w_grad=2 * np.exp(2 * W))


def test_stop_gradient_cuts_one_path(net):
    net.Mul([net.StopGradient("x", "frozen"), "x"], "h")
    net.Mul([net.StopGradient("w", "w"), "h"], "loss")
    assert "w" not in net.AddGradientOperators(["loss"])
    check(net, x_grad=X * W)


def test_labels_and_conditions_get_no_gradient(net):
    workspace.FeedBlob("logits", X[None])
    labels = net.Sigmoid("logits", "labels")
    net.SigmoidCrossEntropyWithLogits(["logits", labels], "entropy")
    net.Where([net.LT(["x", "w"], "smaller"), "x", "x"], "chosen")
    gradients = net.AddGradientOperators(["entropy", "chosen"])
    assert set(gradients) == {"logits", "entropy", "x", "chosen"}
    check(net, logits_grad=[[0, 0, 0]], x_grad=[1, 1, 1])


def test_an_integer_on_the_path_gets_zeros(net):
    workspace.FeedBlob("count", np.array([1, 2, 3], np.int32))
    net.Mul([net.Cast("count", "weight", to=core.DataType.FLOAT), "x"], "loss")
    net.AddGradientOperators(["loss"])
    check(net, x_grad=[1, 2, 3], count_grad=[0, 0, 0])


def test_skipped_operators_are_constants(net):
    net.Sin("x", "h")
    net.Mul(["h", "x"], "loss")
    net.AddGradientOperators(["loss"], skip=1)
    check(net, x_grad=np.sin(X), h_grad=X)


def test_later_operators_use_gradients_and_change_their_sources(net):
    gradients = net.AddGradientOperators([net.Sqr("w", "loss")])
    net.WeightedSum(["w", net.Const([1.0]), gradients["w"], net.Const([-0.25])], "w")
    workspace.CreateNet(net)
    workspace.RunNet(net, 3)
    np.testing.assert_allclose(workspace.FetchBlob("w"), W / 8)


def test_a_second_call_differentiates_another_loss_or_a_gradient(net):
    net.AddGradientOperators([net.Exp("w", "other")])
    slope = net.AddGradientOperators([net.Sin("x", "y")])["x"]
    net.AddGradientOperators([net.Copy(slope, "slope")])
    check(net, w_grad=np.exp(W), slope=np.cos(X), x_grad=-np.sin(X))


def test_gradients_survive_saving_renaming_and_appending(net):
    net.AddGradientOperators([net.Sqr("x", "x")])
    loaded = core.Net(caffe2_pb2.NetDef.FromString(net.Proto().SerializeToString()))
    whole = core.Net("whole")
    whole.Exp("w", "w")
    whole.AppendNet(loaded.Clone("renamed", {"x": "w", "x_grad": "slope"}))
    check(whole, slope=2 * np.exp(W))


def test_gradients_use_the_draws_of_the_forward_pass(net):
    workspace.FeedBlob("x", np.ones(200, np.float32))
    net.Dropout("x", ["y", "mask"], ratio=0.5, is_test=0)
    net.AddGradientOperators(["y"])
    workspace.RunNetOnce(net)
    y, gradient = workspace.FetchBlobs(["y", "x_grad"])
    assert set(y) == {0, 2}
    np.testing.assert_array_equal(gradient, y)


def test_the_backward_pass_cannot_run_without_its_forward_pass(net):
    net.AddGradientOperators([net.Sqr("x", "y")])
    workspace.RunNetOnce(net)
    with pytest.raises(ob.GraphError, match="must run in the net that it was added to"):
        workspace.RunOperatorOnce(net.Proto().op[-1])


def test_caffe2s_gradient_operators_are_refused_with_the_way_out(net):
    net.ReluGradient(["x", "w"], "x_grad")
    with pytest.raises(ob.GraphError, match=r"ReluGradient at .* net\.AddGradientOperators"):
        workspace.RunNetOnce(net)


def test_an_unknown_loss_is_refused(net):
    with pytest.raises(ob.GraphError, match="has no blob 'loss'"):
        net.AddGradientOperators(["loss"])
