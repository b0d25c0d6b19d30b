import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import outboard as ob
from outboard._src.transport import transfers
from outboard._src.transport.retries import ConnectionLost
from outboard.caffe2 import caffe2_pb2, core, workspace
from outboard.caffe2.transformations import Transformer

pytestmark = pytest.mark.usefixtures("caffe2")

transformer = Transformer()
STATISTICS = ["scale", "shift", "mean", "var"]


def feed(rank=2, order="NCHW", kernel=3, dtype=np.float32):
    """X and the weights of a Conv and a SpatialBN with three channels."""
    rng = np.random.default_rng(0)

    def shape(first, size):
        return [first, 3, *[size] * rank] if order == "NCHW" else [first, *[size] * rank, 3]

    blobs = {"X": rng.normal(size=shape(2, 4)), "w": rng.normal(size=shape(3, kernel)) / 3}
    blobs |= {name: rng.uniform(0.5, 1.5, 3) for name in ["b", *STATISTICS]}
    for name, value in blobs.items():
        workspace.FeedBlob(name, value.astype(dtype))
    return {name: value.astype(dtype) for name, value in blobs.items()}


def conv(x, y, **arguments):
    return core.CreateOperator("Conv", [x, "w", "b"], y, **{"kernel": 3, "pad": 1} | arguments)


def norm(x, y, **arguments):
    return core.CreateOperator("SpatialBN", [x, *STATISTICS], y, **{"is_test": 1} | arguments)


def op(kind, inputs, outputs, **arguments):
    return core.CreateOperator(kind, inputs, outputs, **arguments)


def net_of(*ops, outputs=()):
    return caffe2_pb2.NetDef(name="net", op=ops, external_output=outputs)


def branch(*ops, inputs=()):
    return op("If", ["condition", *inputs], [], then_net=net_of(*ops))


def results(net, x, names):
    for name in "XYZ":
        workspace.FeedBlob(name, x)
    workspace.RunNetOnce(net)
    return [workspace.FetchBlob(name) for name in names]


def assert_same(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4)


def types(net):
    return [each.type for each in net.op]


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
@pytest.mark.parametrize("weights", [["w"], ["w", "b"]])
def test_folding_keeps_the_result_and_every_blob(rank, order, weights):
    blobs = feed(rank, order)
    net = core.Net("net")
    net.Conv(["X", *weights], "Y", kernels=[3] * rank, order=order)
    net.SpatialBN(["Y", *STATISTICS], "Z", is_test=1, order=order, epsilon=0.5)
    expected = results(net, blobs["X"], "Z")
    transformer.FuseConvBN(net)
    assert types(net.Proto()) == ["Conv"]
    assert_same(results(net, blobs["X"], "Z"), expected)
    for name, value in blobs.items():
        np.testing.assert_array_equal(workspace.FetchBlob(name), value)


def test_folded_weights_take_no_name_of_the_workspace_or_the_net():
    x = feed()["X"]
    first, second = (
        net_of(conv("X", "Y"), norm("Y", "Z", epsilon=e), op("Relu", "X", "w_folded"))
        for e in (0.1, 0.9)
    )
    expected = [results(net, x, "Z") for net in (first, second)]
    transformer.FuseConvBN(first)
    transformer.FuseConvBN(second)
    assert types(first) == types(second) == ["Conv", "Relu"]
    assert_same([results(net, x, "Z") for net in (first, second)], expected)


def test_a_row_of_normalisations_leaves_one_pair_of_weights():
    x, before = feed()["X"], {*workspace.Blobs(), "Y", "Z"}
    net = net_of(conv("X", "Y"), norm("Y", "Y"), norm("Y", "Z"))
    expected = results(net, x, "Z")
    transformer.FuseConvBN(net)
    assert set(workspace.Blobs()) - before == {"w_folded", "w_folded_bias"}
    assert_same(results(net, x, "Z"), expected)


UNFOLDABLE = {
    "training": net_of(conv("X", "Y"), norm("Y", ["Z", "mean", "var", "m", "v"], is_test=0)),
    "training with one output": net_of(conv("X", "Y"), norm("Y", "Z", is_test=0)),
    "a second reader": net_of(conv("X", "Y"), norm("Y", "Z"), op("Relu", "Y", "R")),
    "a reader in a subnet": net_of(conv("X", "Y"), norm("Y", "Z"), branch(op("Relu", "Y", "R"))),
    "a writer in a subnet": net_of(conv("X", "Y"), branch(op("Relu", "X", "Y")), norm("Y", "Z")),
    "a reader in the next run": net_of(op("Relu", "Y", "X"), conv("X", "Y"), norm("Y", "Z")),
    "an external output": net_of(conv("X", "Y"), norm("Y", "Z"), outputs=["Y", "Z"]),
    "a weight that the net writes": net_of(conv("X", "Y"), norm("Y", "Z"), op("Relu", "w", "w")),
    "a mean that a subnet writes": net_of(
        branch(op("Relu", "b", "mean")), conv("X", "Y"), norm("Y", "Z")
    ),
    "an activation between": net_of(conv("X", "Y", activation="Relu"), norm("Y", "Z")),
    "another order": net_of(conv("X", "Y"), norm("Y", "Z", order="NHWC")),
    "no place for both": net_of(conv("X", "Y"), op("Relu", "Z", "X"), norm("Y", "Z")),
}


@pytest.mark.parametrize("case", UNFOLDABLE)
def test_what_cannot_be_folded_is_left_alone(case):
    blobs, net = feed(), net_of(*UNFOLDABLE[case].op, outputs=UNFOLDABLE[case].external_output)
    transformer.FuseConvBN(net)
    assert net == UNFOLDABLE[case]
    assert set(workspace.Blobs()) == set(blobs)


def test_a_net_with_gradients_is_left_alone():
    feed()
    net = core.Net(net_of(conv("X", "Y"), norm("Y", "Y")))
    net.AddGradientOperators(["Y"])
    before = types(net.Proto())
    transformer.FuseConvBN(net)
    assert types(net.Proto()) == before


def test_weights_that_would_overflow_are_not_folded():
    feed(dtype=np.float16)
    workspace.FeedBlob("w", np.full((3, 3, 3, 3), 6e4, np.float16))
    workspace.FeedBlob("scale", np.full(3, 100, np.float16))
    net = net_of(conv("X", "Y"), norm("Y", "Z"))
    transformer.FuseConvBN(net)
    assert types(net) == ["Conv", "SpatialBN"]


@pytest.mark.parametrize(
    ("weight", "error"), [("absent", ob.BlobNotFoundError), ("X", ob.ShapeError)]
)
def test_a_failure_changes_neither_net_nor_workspace(weight, error):
    blobs = feed()
    ops = [conv("X", "Y"), norm("Y", "Z"), op("Conv", ["Z", weight], "Y", kernel=3), norm("Y", "R")]
    net = net_of(*ops)
    with pytest.raises(error, match=weight):
        transformer.FuseConvBN(net)
    assert net == net_of(*ops)
    assert set(workspace.Blobs()) == set(blobs)


def test_a_net_of_several_chunks_comes_back_whole():
    net = net_of(op("GivenTensorFill", [], "big", shape=[1 << 20], values=np.arange(1.0 * 2**20)))
    serialized = net.SerializeToString()
    transformer.AddNNPACK(net)
    assert net.SerializeToString() == serialized


@pytest.mark.parametrize(
    ("inputs", "arguments", "engine"),
    [
        (3, {"kernel": 3}, "NNPACK"),
        (3, {"kernel": 1}, "NNPACK"),
        (3, {"kernels": [3, 5], "strides": [1, 1]}, "NNPACK"),
        (2, {"kernel": 3}, ""),
        (3, {"kernel": 3, "order": "NHWC"}, ""),
        (3, {"kernel": 3, "stride_h": 1, "stride_w": 2}, ""),
        (3, {"kernel_h": 1, "kernel_w": 7}, ""),
        (3, {"kernels": [3, 3, 3]}, ""),
    ],
)
def test_which_convolutions_suit_nnpack(inputs, arguments, engine):
    net = net_of(op("Conv", ["X", "w", "b"][:inputs], "Y", **arguments))
    transformer.AddNNPACK(net)
    assert net.op[0].engine == engine


def test_folding_is_repeated_if_its_answer_is_lost(monkeypatch):
    def lose_once(responses):
        monkeypatch.undo()
        transfers.header_of(responses)
        raise ConnectionLost("cut")

    x, net = feed()["X"], net_of(conv("X", "Y"), norm("Y", "Z"))
    expected = results(net, x, "Z")
    monkeypatch.setattr(transfers, "header_of", lose_once)
    transformer.FuseConvBN(net)
    assert types(net) == ["Conv"]
    assert_same(results(net, x, "Z"), expected)


def fuse_relus(net):
    transformer.AddNNPACK(net)
    transformer.FuseNNPACKConvRelu(net)


def test_a_fused_convolution_is_not_in_place_and_keeps_the_last_name_if_it_can():
    x = feed()["X"]
    net = net_of(conv("X", "Y"), op("Relu", "Y", "Z"), conv("Z", "Y"), op("Relu", "Y", "Z"))
    expected = results(net, x, "Z")
    fuse_relus(net)
    assert types(net) == ["Conv", "Conv"]
    assert all(each.output[0] not in each.input for each in net.op)
    assert_same(results(net, x, "Z"), expected)


def test_an_external_output_is_never_renamed():
    free, declared = (net_of(conv("X", "Y"), op("Relu", "Y", "X"), outputs=o) for o in ([], ["X"]))
    fuse_relus(free)
    fuse_relus(declared)
    assert [each.output for each in free.op] == [["X_relu"]]
    assert types(declared) == ["Conv", "Relu"]


NAME = st.sampled_from("XYZ")
LAYERS = {
    "conv": lambda x, y, z: [conv(x, y)],
    "conv, norm": lambda x, y, z: [conv(x, y), norm(y, z)],
    "conv, relu": lambda x, y, z: [conv(x, y), op("Relu", y, z)],
    "norm": lambda x, y, z: [norm(x, y)],
    "relu": lambda x, y, z: [op("Relu", x, y)],
    "add": lambda x, y, z: [op("Add", [x, y], z)],
}


@settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.tuples(st.sampled_from(list(LAYERS)), NAME, NAME, NAME), min_size=2, max_size=5),
    st.lists(NAME, min_size=1, unique=True),
)
def test_no_reuse_of_names_changes_an_external_output(layers, outputs):
    x = feed()["X"]
    net = net_of(*(o for kind, *names in layers for o in LAYERS[kind](*names)), outputs=outputs)
    expected = results(net, x, outputs)
    transformer.FuseConvBN(net)
    fuse_relus(net)
    assert_same(results(net, x, outputs), expected)
