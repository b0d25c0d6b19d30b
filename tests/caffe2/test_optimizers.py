import numpy as np
import pytest

import outboard as ob
from outboard.caffe2 import brew, caffe2_pb2, core, model_helper, optimizer, workspace
from support import servers

pytestmark = pytest.mark.usefixtures("caffe2")

RECORDED = servers.ROOT.parent / "shared/caffe2-cases/training"
X = np.array([[1.0, -2.0], [0.5, 3.0]], np.float32)
START = np.array([0.5, -1.0, 0.25])  # two weights and a bias


def linear_model():
    model = model_helper.ModelHelper()
    fills = [("GivenTensorFill", {"values": values}) for values in (START[:2], START[2:])]
    loss = brew.fc(model, "X", "fc", 2, 1, *fills).SumSqrElements([], "loss")
    model.AddGradientOperators([loss])
    return model


def gradient(p):
    rows = np.column_stack([X, np.ones(2)])
    return 2 * rows.T @ (rows @ p)


def parameters():
    return np.append(workspace.FetchBlob("fc_w"), workspace.FetchBlob("fc_b"))


def train(model, steps):
    workspace.FeedBlob("X", X)
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    workspace.RunNet(model.net, steps)
    return parameters()


# Each rule takes the step's number, the gradient and two accumulators, and gives the decrease.
def plain(n, g, m, v):
    return 0.02 * g


def stepped(n, g, m, v):
    return 0.02 * 0.5 ** (n // 2) * g


def heavy_ball(n, g, m, v):
    m[:] = 0.9 * m + 0.02 * g
    return m


def nesterov(n, g, m, v):
    return 0.9 * heavy_ball(n, g, m, v) + 0.02 * g


def clipped(n, g, m, v):
    return 0.02 * g * min(1, 15 / np.linalg.norm(g))


def adagrad(n, g, m, v):
    v += g * g
    return 0.02 * g / (np.sqrt(v) + 1e-4)


def adadelta(n, g, m, v):
    v[:] = 0.95 * v + 0.05 * g * g
    step = g * np.sqrt((m + 1e-4) / (v + 1e-4))
    m[:] = 0.95 * m + 0.05 * step * step
    return 0.02 * step


def adam(n, g, m, v):
    m[:], v[:] = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    return 0.02 * np.sqrt(1 - 0.999 ** (n + 1)) / (1 - 0.9 ** (n + 1)) * m / (np.sqrt(v) + 1e-8)


def rms_prop(n, g, m, v):
    v[:] = 0.9 * v + 0.1 * g * g
    m[:] = 0.02 * (0.5 * m + g / np.sqrt(v + 1e-5))
    return m


@pytest.mark.parametrize(
    ("build", "arguments", "rule"),
    [
        (optimizer.build_sgd, {}, plain),
        (optimizer.build_sgd, {"policy": "step", "stepsize": 2, "gamma": 0.5}, stepped),
        (optimizer.build_sgd, {"momentum": 0.9}, nesterov),
        (optimizer.build_sgd, {"momentum": 0.9, "nesterov": False}, heavy_ball),
        (optimizer.build_sgd, {"max_gradient_norm": 15}, clipped),
        (optimizer.build_adagrad, {}, adagrad),
        (optimizer.build_adadelta, {}, adadelta),
        (optimizer.build_adam, {}, adam),
        (optimizer.build_rms_prop, {"momentum": 0.5}, rms_prop),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_an_optimizer_follows_its_formula(build, arguments, rule):
    model = linear_model()
    build(model, 0.02, **arguments)
    expected, state = START, np.zeros((2, 3))
    for n in range(1, 6):
        expected = expected - rule(n, gradient(expected), *state)
    np.testing.assert_allclose(train(model, 5), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("add_decay", [optimizer.add_weight_decay, brew.add_weight_decay])
def test_weight_decay_spares_the_bias(add_decay):
    model = linear_model()
    add_decay(model, 2)
    optimizer.build_sgd(model, 0.02)
    expected = START - 0.02 * (gradient(START) + 2 * START * [1, 1, 0])
    np.testing.assert_allclose(train(model, 1), expected, rtol=1e-5)


def test_two_optimizers_share_the_count_and_keep_their_own_rates():
    model = linear_model()
    optimizer.build_sgd(model, 0.02, parameters=["fc_w"])
    second = optimizer.build_sgd(model, 0.5, parameters=["fc_b"])
    expected = START - np.array([0.02, 0.02, 0.5]) * gradient(START)
    np.testing.assert_allclose(train(model, 1), expected, rtol=1e-5)
    assert workspace.FetchBlob("optimizer_iteration") == [1]
    assert workspace.FetchBlob(second.get_cpu_blob_name("lr")) == -0.5


def test_the_rate_can_be_changed_between_runs():
    model = linear_model()
    optimizer.build_sgd(model, 0.02, allow_lr_injection=True, max_gradient_norm=1e6)
    first = train(model, 1)
    optimizer.set_lr_injection(0.25)
    workspace.RunNet(model.net)
    assert optimizer.get_lr_injection() == 0.25
    np.testing.assert_allclose(parameters(), first - 0.005 * gradient(first), rtol=1e-5)


def test_the_norm_of_float16_gradients_does_not_overflow():
    model = model_helper.ModelHelper()
    workspace.FeedBlob("w", np.ones(400, np.float16))
    workspace.FeedBlob("slope", np.full(400, 50, np.float16))
    model.AddParameter(core.BlobReference("w"))
    model.AddGradientOperators([model.net.SumElements(model.net.Mul(["w", "slope"]), "loss")])
    optimizer.build_sgd(model, 1.0, max_gradient_norm=10)
    workspace.RunNetOnce(model.param_init_net)
    workspace.RunNetOnce(model.net)
    np.testing.assert_allclose(workspace.FetchBlob("w"), 0.5, rtol=1e-3)


def test_the_auxiliary_parameters_are_the_state_to_save():
    local, shared = optimizer.build_adam(linear_model(), 0.1).get_auxiliary_parameters()
    assert local == [f"fc_{p}_{moment}_moment" for p in "wb" for moment in ("first", "second")]
    assert shared == ["optimizer_iteration"]


def test_the_training_step_stays_on_the_models_device():
    model = model_helper.ModelHelper()
    with core.DeviceScope(core.DeviceOption(caffe2_pb2.CUDA)):
        y = brew.fc(model, "X", "Y", 2, 1)
    model.AddGradientOperators([y])
    optimizer.build_adam(model, 0.1)
    ops = [op for op in (*model.InitProto().op, *model.Proto().op) if not op.is_gradient_op]
    assert {op.device_option.device_type for op in ops} == {caffe2_pb2.CUDA}


def test_mistakes_are_refused():
    with pytest.raises(ob.GraphError, match="AddGradientOperators first"):
        optimizer.build_sgd(model_helper.ModelHelper(), 0.1)
    with pytest.raises(ob.InvalidArgumentError, match="negative"):
        optimizer.build_sgd(linear_model(), -0.1)
    model = linear_model()
    optimizer.build_sgd(model, 0.1, lars=0.5)
    with pytest.raises(ob.GraphError, match="lars"):
        train(model, 1)


SGD = {"policy": "step", "stepsize": 4, "gamma": 0.5, "momentum": 0.9, "nesterov": 0}


@pytest.mark.parametrize("folder", sorted(RECORDED.glob("*/")), ids=lambda folder: folder.name)
@pytest.mark.parametrize(
    ("name", "build", "rate", "arguments"),
    [("sgd", optimizer.build_sgd, 0.05, SGD), ("adam", optimizer.build_adam, 0.01, {})],
    ids=["sgd", "adam"],
)
def test_training_matches_runs_recorded_from_caffe2(folder, name, build, rate, arguments):
    """Skipped where the recordings are absent."""
    recorded, model = np.load(folder / "run.npz"), model_helper.ModelHelper()
    model.param_init_net, model.net = (
        core.Net(caffe2_pb2.NetDef.FromString((folder / file).read_bytes()))
        for file in ("init_net.pb", "predict_net.pb")
    )
    for op in model.InitProto().op:
        model.AddParameter(op.output[0])
    model.AddGradientOperators(["loss"])
    build(model, rate, **arguments)

    workspace.RunNetOnce(model.param_init_net)
    losses = []
    for data, label in zip(recorded["data"], recorded["label"], strict=True):
        workspace.FeedBlob("data", data)
        workspace.FeedBlob("label", label)
        workspace.RunNetOnce(model.net)
        losses.append(workspace.FetchBlob("loss"))
    np.testing.assert_allclose(losses, recorded[f"{name}/loss"], rtol=1e-3, atol=1e-3)
    for param in model.params:
        final = recorded[f"{name}/final/{param}"]
        np.testing.assert_allclose(workspace.FetchBlob(param), final, rtol=1e-3, atol=1e-3)
