import numpy as np
import pytest

import outboard as ob
from outboard.caffe2 import brew, caffe2_pb2, core, model_helper, workspace
from outboard.caffe2.device_checker import DeviceChecker
from outboard.caffe2.gradient_checker import GradientChecker, NetGradientChecker
from outboard.caffe2.net_builder import NetBuilder, ops

pytestmark = pytest.mark.usefixtures("caffe2")

X = np.array([[0.5, -1.0, 2.0], [1.5, 0.25, -0.75]], np.float32)
checker = GradientChecker(0.01, 0.01)


@pytest.mark.parametrize("x", [X, X[0, 0], X[:0], X.astype(np.float64)], ids=lambda x: str(x.shape))
def test_the_estimate_is_the_slope_of_half_the_squares(x):
    ok, gradient, estimate = checker.CheckSimple(core.CreateOperator("Sin", "X", "Y"), [x], 0, [0])
    assert ok
    np.testing.assert_allclose(gradient, np.sin(x) * np.cos(x), atol=1e-5, strict=True)
    np.testing.assert_allclose(estimate, np.sin(x) * np.cos(x), atol=1e-3, strict=True)


@pytest.mark.parametrize("position", [0, 1])
def test_an_input_that_is_overwritten_is_restored_for_each_difference(position):
    op = core.CreateOperator("Sum", ["A", "B"], "A")
    ok, _, estimate = checker.CheckSimple(op, [X, 2 * X], position, [0])
    assert ok
    np.testing.assert_allclose(estimate, 3 * X, atol=1e-3)


def test_the_operator_checker_fails_on_a_stopped_gradient(caplog):
    op = core.CreateOperator("StopGradient", "X", "Y")
    ok, gradient, estimate = checker.CheckSimple(op, [X], 0, [0])
    assert not ok
    assert not gradient.any()
    np.testing.assert_allclose(estimate, X, atol=1e-3)
    assert "StopGradient: gradient of X" in caplog.text


@pytest.mark.parametrize(("factor", "is_right"), [(3.0, True), (3.2, False)])
def test_the_operator_checker_judges_given_gradient_operators(factor, is_right):
    op = core.CreateOperator("Scale", "X", "Y", scale=3.0)
    backward = core.CreateOperator("Scale", "Y_grad", "X_grad", scale=factor)
    assert checker.CheckSimple(op, [X], 0, [0], grad_ops=[backward])[0] == is_right


def test_integers_have_no_gradient_to_check():
    with pytest.raises(ob.DtypeError, match="'X' is int32"):
        checker.CheckSimple(core.CreateOperator("Copy", "X", "Y"), [X.astype(np.int32)], 0, [0])


def test_the_net_checker_reads_parameters_from_the_workspace_and_leaves_it_alone(client):
    model = model_helper.ModelHelper()
    loss = brew.fc(model, "X", "Y", 3, 2).Tanh([], "T").SumElements([], "loss")
    workspace.RunNetOnce(model.param_init_net)
    before = workspace.Blobs(), client.workspaces(), str(model.Proto())
    NetGradientChecker.Check(model.net, [loss], {"X": X}, "Y_w")
    assert (workspace.Blobs(), client.workspaces(), str(model.Proto())) == before


def square(stopped=False):
    net = core.Net("square")
    net.Mul(["X", net.StopGradient("X", "frozen") if stopped else "X"], "Y")
    return net


def test_the_net_checker_fails_on_half_a_gradient():
    NetGradientChecker.Check(square(), ["Y"], {"X": X}, "X")
    with pytest.raises(AssertionError, match="gradient of X"):
        NetGradientChecker.Check(square(stopped=True), ["Y"], {"X": X}, "X")


def test_the_net_checker_goes_through_branches_under_any_name_scope():
    with NetBuilder(_use_control_ops=True, initial_scope=["X"]) as builder:
        ops.Copy("X", "Y")
        with ops.IfNet(ops.Const(True)):
            ops.Sin("X", "Y")
    with core.NameScope("elsewhere"):
        NetGradientChecker.Check(builder.get()[0], ["Y"], {"X": X}, "X", 0.01, 0.001)


def test_nets_are_compared_by_output_and_by_gradient():
    def compare(other):
        NetGradientChecker.CompareNets([square(), other], [["Y"], ["Y"]], [0], ["X"], {"X": X})

    same, cube = core.Net("same"), core.Net("cube")
    same.Sqr("X", "Y")
    cube.Cube("X", "Y")
    compare(same)
    with pytest.raises(AssertionError, match="Y, in nets 1 and 0"):
        compare(cube)
    with pytest.raises(AssertionError, match="gradient of X, in nets 1 and 0"):
        compare(square(stopped=True))


@pytest.mark.parametrize(("seed", "agree"), [(1, True), (2, False)])
def test_the_device_checker_fails_when_devices_draw_differently(seed, agree):
    options = [core.DeviceOption(caffe2_pb2.CPU, random_seed=each) for each in (1, seed)]
    op = core.CreateOperator("GaussianFill", "X", "Y")
    assert DeviceChecker(0.01, options).CheckSimple(op, [X], [0]) == agree

    net = core.Net("net")
    net.GaussianFill(net.Relu("X", "R"), "Y")
    assert DeviceChecker(0.01, options).CheckNet(net, {"X": X}) == agree
    assert DeviceChecker(0.01, options).CheckNet(net, {"X": X}, ignore=["Y"])


def test_the_device_checker_really_asks_for_each_device():
    options = [core.DeviceOption(caffe2_pb2.CPU), core.DeviceOption(caffe2_pb2.CUDA)]
    op = core.CreateOperator("Tanh", "X", "Y")
    if workspace.NumGpuDevices():
        assert DeviceChecker(1e-5, options).CheckSimple(op, [X], [0])
    else:
        with pytest.raises(ob.DeviceError):
            DeviceChecker(1e-5, options).CheckSimple(op, [X], [0])
