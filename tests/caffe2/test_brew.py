import numpy as np
import pytest

import outboard as ob
from outboard.caffe2 import brew, core, test_util, workspace
from outboard.caffe2.model_helper import ModelHelper

pytestmark = pytest.mark.usefixtures("caffe2")

IMAGES = np.random.default_rng(0).normal(size=(2, 4, 6, 6)).astype(np.float32)
PER_CHANNEL = {"s": (4,), "b": (4,)}

# For each helper: its arguments after the blobs, its output's shape and its parameters' shapes.
LAYERS = {
    "conv": (
        {"dim_in": 4, "dim_out": 5, "kernel": 3},
        (2, 5, 4, 4),
        {"w": (5, 4, 3, 3), "b": (5,)},
    ),
    "conv_nd": (
        {"dim_in": 4, "dim_out": 5, "kernel": [1, 3], "no_bias": True},
        (2, 5, 6, 4),
        {"w": (5, 4, 1, 3)},
    ),
    "group_conv": (
        {"dim_in": 4, "dim_out": 6, "kernel": 3, "group": 2},
        (2, 6, 4, 4),
        {"w": (6, 2, 3, 3), "b": (6,)},
    ),
    "conv_transpose": (
        {"dim_in": 4, "dim_out": 5, "kernel": 2, "stride": 2},
        (2, 5, 12, 12),
        {"w": (4, 5, 2, 2), "b": (5,)},
    ),
    "max_pool": ({"kernel": 2, "stride": 2}, (2, 4, 3, 3), {}),
    "average_pool": ({"global_pooling": True}, (2, 4, 1, 1), {}),
    "spatial_bn": ({"dim_in": 4}, IMAGES.shape, PER_CHANNEL | {"rm": (4,), "riv": (4,)}),
    "spatial_gn": ({"dim_in": 4, "group": 2}, IMAGES.shape, PER_CHANNEL),
    "instance_norm": ({"dim_in": 4}, IMAGES.shape, PER_CHANNEL),
    "lrn": ({"size": 3, "alpha": 0.1, "beta": 0.75}, IMAGES.shape, {}),
    "prelu": ({"num_channels": 4}, IMAGES.shape, {"slope": (4,)}),
    "dropout": ({"is_test": False}, IMAGES.shape, {}),
    "relu": ({"use_cudnn": True}, IMAGES.shape, {}),
    "tanh": ({}, IMAGES.shape, {}),
    "softmax": ({}, IMAGES.shape, {}),
}


def run(model, **feeds):
    for name, value in feeds.items():
        workspace.FeedBlob(name, value)
    workspace.RunNetOnce(model.param_init_net)
    workspace.RunNetOnce(model.net)


def arguments_of(op):
    return {argument.name: argument for argument in op.arg}


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_makes_its_parameters_and_runs(name, order):
    def laid_out(shape):
        return (shape[0], *shape[2:], shape[1]) if order == "NHWC" and len(shape) == 4 else shape

    arguments, shape, parameters = LAYERS[name]
    model = ModelHelper(arg_scope={"order": order})
    y = getattr(brew, name)(model, "X", "Y", **arguments)
    run(model, X=IMAGES.reshape(laid_out(IMAGES.shape)))
    assert workspace.FetchBlob(y).shape == laid_out(shape)
    made = {str(param): workspace.FetchBlob(param).shape for param in model.GetAllParams()}
    assert made == {f"Y_{suffix}": laid_out(size) for suffix, size in parameters.items()}


def test_fc_starts_with_xavier_weights_and_no_bias():
    model = ModelHelper()
    brew.fc(model, "X", "Y", 144, 50)
    run(model, X=IMAGES)
    w, b, y = map(workspace.FetchBlob, ["Y_w", "Y_b", "Y"])
    assert 0.95 < np.abs(w).max() / np.sqrt(3 / 144) <= 1.0001
    assert not b.any()
    np.testing.assert_allclose(y, IMAGES.reshape(2, -1) @ w.T, atol=1e-5)


def test_layer_norm_scales_and_shifts():
    model = ModelHelper()
    y, _, _ = brew.layer_norm(model, "X", "Y", 6, axis=3, initial_scale=2, initial_bias=1)
    run(model, X=IMAGES)
    centred = IMAGES - IMAGES.mean(3, keepdims=True)
    expected = 2 * centred / np.sqrt(IMAGES.var(3, keepdims=True) + 1e-4) + 1
    np.testing.assert_allclose(workspace.FetchBlob(y), expected, atol=1e-5)


def test_a_test_model_uses_what_the_training_model_has_learnt():
    training = ModelHelper("training", arg_scope={"is_test": False})
    testing = ModelHelper("testing", init_params=False, arg_scope={"is_test": True})
    for model in (training, testing):
        y = brew.spatial_bn(model, "X", "Y", 4, momentum=0.0, epsilon=1e-9)
        brew.dropout(model, brew.relu(model, y, y), "Z")
        run(model, X=IMAGES)
    assert not testing.InitProto().op
    assert (training.params, training.GetComputedParams()) == (["Y_s", "Y_b"], ["Y_rm", "Y_riv"])
    axes = {"axis": (0, 2, 3), "keepdims": True}
    expected = (IMAGES - IMAGES.mean(**axes)) / IMAGES.std(**axes, ddof=1)
    np.testing.assert_allclose(workspace.FetchBlob("Z"), expected.clip(0), atol=1e-5)


def test_the_helpers_without_parameters():
    model, x = ModelHelper(), np.array([[1, 0], [0, 2], [3, 0]], np.float32)
    brew.concat(model, ["X", brew.sum(model, ["X", "X"], "twice")], "rows", axis=0)
    brew.concat(model, ["X", "X"], "channels")
    brew.transpose(model, "X", "T")
    brew.accuracy(model, ["X", "label"], "accuracy")
    brew.iter(model, "count")
    run(model, X=x, label=np.array([0, 1, 1], np.int32))
    expected = {"rows": np.vstack([x, 2 * x]), "channels": np.hstack([x, x]), "T": x.T}
    for name, value in (expected | {"accuracy": 2 / 3, "count": [1]}).items():
        np.testing.assert_allclose(workspace.FetchBlob(name), value, rtol=1e-6)


def test_the_nearest_default_wins_and_ends_with_its_block():
    model = ModelHelper(arg_scope={"stride": 1})
    with brew.arg_scope([brew.max_pool, brew.conv], stride=2, kernel=3):
        with brew.arg_scope(brew.max_pool, stride=3):
            brew.max_pool(model, "X", "a")
            brew.max_pool(model, "X", "b", stride=4)
        brew.conv(model, "X", "c", 1, 1, 5)
    brew.max_pool(model, "X", "d")
    ops = list(map(arguments_of, model.Proto().op))
    assert [op["stride"].i for op in ops] == [3, 4, 2, 1]
    assert [op["kernel"].i for op in ops if "kernel" in op] == [3, 3, 5]


def test_a_registered_helper_gets_the_defaults():
    def describe(model, order, size=1):
        return order, size

    brew.Register(describe)
    with brew.arg_scope([brew.describe], size=2):
        assert brew.describe(ModelHelper(arg_scope={"order": "NHWC", "pad": 1})) == ("NHWC", 2)
    assert brew.has_helper("describe")
    with pytest.raises(AttributeError, match="already"):
        brew.Register(describe)


def test_parameters_follow_name_scopes_and_are_shared_by_name():
    model = ModelHelper()
    with core.NameScope("left"):
        brew.fc(model, "X", "fc", 2, 2)
        brew.fc(model, "fc", "fc", 2, 2)
        with pytest.raises(ob.ShapeError, match="left/fc_w"):
            brew.fc(model, "X", "fc", 3, 2)
    with core.NameScope("leftover"):
        loss = model.SumElements(brew.fc(model, "X", "fc", 2, 2), "loss")
        assert model.GetParams() == ["leftover/fc_w", "leftover/fc_b"]
    assert model.GetParams("left") == ["left/fc_w", "left/fc_b"]
    model.AddGradientOperators([loss])
    assert model.param_to_grad == {f"leftover/fc_{p}": f"leftover/fc_{p}_grad" for p in "wb"}


def test_mistakes_are_refused():
    model = ModelHelper()
    with pytest.raises(ob.InvalidArgumentError, match="is_test"):
        brew.dropout(model, "X", "Y")
    with pytest.raises(ob.ShapeError, match="3 groups"):
        brew.conv(model, "X", "Y", 4, 6, 3, group=3)
    model.AddGradientOperators([brew.fc(model, "X", "Y", 2, 2)])
    with pytest.raises(ob.GraphError, match="already"):
        model.AddGradientOperators(["Y"])
    model.AddParameter("Y_w")
    with pytest.raises(ob.GraphError, match="twice: 'Y_w'"):
        model.Validate()


def test_a_test_case_leaves_no_blob_behind():
    class Case(test_util.TestCase):
        def runTest(self):
            test_util.randBlobsFloat32(["a", "b"], 2, 3, offset=5)
            blob = workspace.FetchBlob("b")
            assert (blob.shape, blob.dtype, blob.min() >= 5) == ((2, 3), np.float32, True)

    assert Case().run().wasSuccessful()
    assert workspace.Blobs() == []
