"""Parsing and lowering count in a quota, before they take their memory."""

import tracemalloc

import numpy as np
import onnx
import psutil
import pytest
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper

import outboard as ob
from outboard.caffe2 import caffe2_pb2, core, transformations, workspace
from outboard_kernels.program import Spec
from outboard_protocol import graph as graphs
from outboard_protocol.graph import Graph, Input, Node
from outboard_protocol.v1 import graph_pb2
from outboard_server.compiler.decoding import decode_module
from outboard_server.compiler.graph.footprint import measure_footprint
from outboard_server.compiler.metering import Meter
from outboard_server.compiler.onnx.exporting import export
from outboard_server.compiler.onnx.importing import Import
from outboard_server.compiler.onnx.weights import with_weights, without_weights
from outboard_server.compiler.scope import Scope
from outboard_server.compiler.segments import Feed, Segmenter
from support.servers import TeamServer

X = np.ones(2, np.float32)
OPSETS = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    with TeamServer(tmp_path_factory.mktemp("data"), "--quota", "10MB") as server:
        yield server


@pytest.fixture
def limited(team):
    client = team.connect("ada")
    yield client.workspace("w")
    client.delete_workspace("w")


def model_of(nodes, initializers=(), functions=()):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [2]) for name in ("v0", "y"))
    last = helper.make_node("Identity", nodes[-1].output if nodes else ["v0"], ["y"])
    graph = helper.make_graph([*nodes, last], "g", [x], [y], initializers)
    return helper.make_model(graph, opset_imports=OPSETS, functions=functions)


def chain(length):
    return model_of([helper.make_node("Relu", [f"v{i}"], [f"v{i + 1}"]) for i in range(length)])


def weights(count, size):
    arrays = (np.full(size, i, np.float32) for i in range(count))
    return model_of([], [onnx.numpy_helper.from_array(a, f"w{i}") for i, a in enumerate(arrays)])


def doubling(levels, **attributes):
    """Each function calls the one before twice."""
    bodies = [[helper.make_node("Transpose", ["a"], ["b"], **attributes)]]
    bodies += [
        [helper.make_node(f"f{i}", [a], [b], domain="local") for a, b in ("ac", "cb")]
        for i in range(levels)
    ]
    functions = [
        helper.make_function("local", f"f{i}", ["a"], ["b"], body, OPSETS)
        for i, body in enumerate(bodies)
    ]
    return model_of([helper.make_node(f"f{levels}", ["v0"], ["v1"], domain="local")], [], functions)


def with_empty_messages(count):
    """Concatenating messages merges them."""
    extra = onnx.ModelProto(training_info=[{}]).SerializeToString()
    return chain(1).SerializeToString() + count * extra


def with_note(note):
    model = chain(1)
    model.graph.node[0].metadata_props.add(key="pkg.torch.onnx.fx_node", value=note)
    return model.SerializeToString()


def as_file(model):
    return np.frombuffer(model.SerializeToString(), np.uint8)


SMALL_FILES = {
    "many nodes": lambda: chain(20_000).SerializeToString(),
    "empty messages": lambda: with_empty_messages(1_000_000),
    "inlined functions": lambda: doubling(16).SerializeToString(),
    "inlined attributes": lambda: doubling(10, perm=range(1000, 11_000)).SerializeToString(),
    "words in a note": lambda: with_note("%a [x]=x=x=x](args = (" + "%ab" * 300_000),
    "a byte for each int64": lambda: model_of(
        [], [TensorProto(name="w", data_type=7, dims=[10**6], int64_data=[1] * 10**6)]
    ).SerializeToString(),
}


@pytest.mark.parametrize("name", SMALL_FILES)
def test_a_small_file_that_would_grow_past_the_quota_is_refused(team, limited, tmp_path, name):
    (path := tmp_path / "m.onnx").write_bytes(SMALL_FILES[name]())
    server = psutil.Process(team.process.pid)
    before = server.memory_info().rss
    with pytest.raises(ob.QuotaError, match="importing the model"):
        limited.load_onnx(path)
    assert server.memory_info().rss - before < 30_000_000
    limited.feed("all", np.zeros(9_000_000, np.uint8))  # Nothing is still charged.


def test_a_model_of_nearly_half_the_quota_loads_and_exports(limited, tmp_path):
    onnx.save(model := weights(3, 380_000), tmp_path / "m.onnx")
    limited.load_onnx(tmp_path / "m.onnx")
    limited.feed("rest", np.zeros(4_500_000, np.uint8))
    limited.model("m").export(tmp_path / "copy.onnx")
    assert onnx.load(tmp_path / "copy.onnx") == model


def test_an_import_gets_the_room_of_an_idle_workspace(team, limited, tmp_path):
    """The room runs out while the weights are copied, so the import has to start again."""
    with team.connect("ada").workspace("idle") as idle:
        idle.feed("x", np.zeros(4_000_000, np.uint8))
        onnx.save(weights(2, 500_000), tmp_path / "m.onnx")
        limited.load_onnx(tmp_path / "m.onnx")
        assert limited.fetch("m/w1").sum() == 500_000
    team.connect("ada").delete_workspace("idle")


def many_operators(x):
    for _ in range(12_000):
        x = ob.relu(x)
    return x


@pytest.mark.parametrize(
    "use",
    [
        lambda function: function(X),
        lambda function: function.save("f", X),
        lambda function: function.start(X, steps=1),
    ],
    ids=["run", "save", "start"],
)
def test_a_graph_that_is_too_large_to_decode_is_refused(limited, use):
    with pytest.raises(ob.QuotaError, match="decoding the graph"):
        use(limited.function(many_operators))


def counted(x, trips):
    return ob.while_loop(lambda i, x: i < trips, lambda i, x: (i + 1, ob.tanh(x)), (0, x))[1]


def test_a_loop_with_a_gradient_is_refused_once_its_trips_fill_the_quota(limited):
    step = limited.function(lambda x, trips: ob.grad(counted(x, trips).sum(), x))
    with pytest.raises(ob.QuotaError, match="the run needs"):
        step(np.zeros(1 << 14, np.float32), np.array(10_000))
    assert step(X, np.array(0)).tolist() == [1, 1]


def test_so_is_one_that_is_lowered_trip_by_trip(limited):
    def gradient(x):
        return ob.grad(ob.while_loop(lambda y: y[0] == y[0], lambda y: y[y == y], x).sum(), x)

    with pytest.raises(ob.QuotaError, match="lowering the graph"):
        limited.function(gradient)(X)


def test_a_loop_without_a_gradient_stays_flat(team):
    team.token("small", memory_quota=300_000)
    step = team.connect("small").workspace("w").function(counted)
    assert step(0 * X, np.array(1000)).tolist() == [0, 0]


def test_a_net_that_is_too_large_to_transform_is_refused(team):
    net = caffe2_pb2.NetDef(op=[{}] * 100_000)
    with workspace.ClientGuard(team.connect("bob")), pytest.raises(ob.QuotaError, match="the net"):
        transformations.Transformer().AddNNPACK(net)


def test_folding_one_weight_into_many_convolutions_is_refused(team):
    net = core.Net("n")
    for i in range(100):
        net.SpatialBN([net.Conv(["x", "w"], f"c{i}", kernel=1), *"ssss"], f"y{i}", is_test=1)
    with workspace.ClientGuard(team.connect("bob")):
        workspace.FeedBlob("w", np.ones((500, 500, 1, 1), np.float32))
        workspace.FeedBlob("s", np.ones(500, np.float32))
        with pytest.raises(ob.QuotaError, match="transforming the net"):
            transformations.Transformer().FuseConvBN(net)
        assert sorted(workspace.Blobs()) == ["s", "w"]


def lower(function, meter):
    segmenter = Segmenter(function, lambda segment: [], meter)
    Scope(function, {}, segmenter).run([Feed(Spec(X.dtype, X.shape))])


def softmaxes(count):
    nodes = [Node("onnx", "Softmax", [f"v{i}"], [f"v{i + 1}"], {}, "a.py:1") for i in range(count)]
    return graphs.encode(Graph([Input("v0")], nodes, [f"v{count}"]))


WORK = {
    "nodes": (lambda: as_file(chain(500)), lambda file, m: Import("m", file, m).finish([])),
    "weights": (lambda: as_file(weights(4, 10**5)), lambda f, m: Import("m", f, m).finish([])),
    "functions": (lambda: as_file(doubling(8)), lambda file, m: Import("m", file, m).finish([])),
    "decoding": (lambda: softmaxes(1000), lambda graph, m: decode_module(*graph, m)),
    "lowering": (lambda: decode_module(*softmaxes(200)), lower),
}


@pytest.mark.parametrize("name", WORK)
def test_the_estimate_covers_what_python_takes(name):
    """tracemalloc does not see protobuf's own memory, which the estimate includes."""
    make, work = WORK[name]
    given, totals = make(), []
    work(given, Meter())  # which fills caches
    tracemalloc.start()
    try:
        work(given, Meter(totals.append))
        taken = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert taken <= max(totals) <= (1.2 if name == "weights" else 5) * taken


@pytest.mark.parametrize("name", WORK)
def test_the_work_can_be_cancelled(name):
    make, work = WORK[name]
    given, calls = make(), []
    work(given, Meter(yield_point=lambda: calls.append(None)))
    assert len(calls) >= (8 if name == "weights" else 500)
    del calls[len(calls) // 2 :]
    with pytest.raises(IndexError, match="pop from empty list"):
        work(given, Meter(yield_point=calls.pop))


def test_an_export_copies_no_weights():
    model, blobs = Import("m", as_file(weights(4, 10**5)), Meter()).finish([])
    meter = Meter()
    file, _ = export(model, blobs, "m.data", False, meter)
    assert onnx.load_from_string(b"".join(file)) == weights(4, 10**5)
    assert meter.total < 50_000


def test_the_footprint_looks_past_what_the_parser_skips():
    """In an unknown group, a field that would be a malformed node is only bytes."""
    group, nodes = bytes([0x7B, 0x12, 0x01, 0xFF, 0x7C]), 1000 * bytes([0x12, 0x00])
    assert len(graph_pb2.Graph.FromString(group + nodes).nodes) == 1000
    assert measure_footprint(group + nodes, graph_pb2.Graph, Meter()).messages >= 1000


def test_setting_weights_aside_changes_no_file_however_it_is_damaged():
    random, whole = np.random.default_rng(0), as_file(weights(3, 1100))
    structure = np.flatnonzero(~np.isin(whole, [0, 0x80, 0x3F, 0x40]))  # not the floats' bytes

    def parsed(serialized):
        try:
            return onnx.load_from_string(serialized)
        except DecodeError:
            return None

    outcomes = set()
    for _ in range(300):
        file = whole.copy()
        file[random.choice(structure)] = random.integers(256)
        rest, set_aside = without_weights(file, Meter())
        measure_footprint(rest, onnx.ModelProto, Meter())
        expected = parsed(file.tobytes())
        assert (parsed(rest) is None) == (expected is None)
        assert parsed(b"".join(with_weights(rest, set_aside, Meter()))) == expected
        outcomes.add(expected is None)
    assert outcomes == {False, True}
