"""What a file's graph means: opsets, functions, subgraphs and names."""

import numpy as np
import onnx
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import outboard as ob
from support.onnx_models import normal, parse


def test_each_opset_has_its_own_semantics(load):
    x, text = normal(2, 3, 4), "m (float[2, 3, 4] x) => (float[2, 3, 4] y) { y = Softmax(x) }"
    for opset, axes in [(7, (1, 2)), (12, (1, 2)), (13, 2), (onnx.defs.onnx_opset_version(), 2)]:
        assert_allclose(load(text, opset)(x)["y"], scipy.special.softmax(x, axes), rtol=1e-5)


def test_opsets_that_are_too_old_or_too_new(load):
    text = "m (float[2] x) => (float[2] y) { y = Add(x, x) }"
    with pytest.raises(ob.GraphError, match=r"Add \(at opset 6\)"):
        load(text, 6)
    with pytest.raises(ob.GraphError, match="has opset 999"):
        load(text, 999)


def test_all_unsupported_operators_are_listed(ws, load):
    with pytest.raises(ob.GraphError, match=r"not supported: First, InBranch, local\.Second$"):
        load("""m (float[2] x, bool c) => (float[2] y) {
            a = First(x)
            b = local.Second(a)
            y = If(c) <then_branch = t () => (z) { z = InBranch(b) },
                       else_branch = e () => (z) { z = First(b) }>
        }""")
    assert ws.models() == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(float[2] x) => (y) { a = Add(x, y) y = Relu(a) }", "cycle: Add 'a' -> Relu 'y' -> Add"),
        ("(float[2] x) => (y) { y = Relu(z) }", "Relu at y needs 'z'"),
        ("(float[2] x) => (y) { z = Relu(x) }", "an output needs 'y'"),
        ("(float[2] x) => (y) { y = Relu(x) y = Tanh(x) }", "computes 'y' twice"),
        ("(float[2] x) => (x) { x = Constant<value = float {1}>() }", "defines 'x' twice"),
        ("(float[2] x) => (y) { y = Relu<leak = 1>(x) }", "Relu at y: has no attribute 'leak'"),
        ("(string[2] x) => (y) { y = Identity(x) }", "'x' has the type string"),
        ("(seq(float[2]) x) => (y) { y = Identity(x) }", "only tensors"),
    ],
)
def test_malformed_graphs(ws, load, text, message):
    with pytest.raises(ob.InvalidArgumentError, match=message):
        load(f"m {text}")
    assert ws.models() == []


def test_nodes_may_be_out_of_order(load):
    model = load("""m (float[2] x, bool c) => (float[2] y) {
        y = If(c) <then_branch = t () => (z) { z = Neg(b) },
                   else_branch = e () => (z) { z = Abs(b) }>
        b = Mul(a, a)
        a = Add(x, x)
    }""")
    assert_array_equal(model([1, 2], True)["y"], [-4, -16])


def test_names_cannot_reach_blobs(ws, load):
    ws.feed("w", np.float32([5, 5]))
    model = parse("m (float[2] x) => (float[2] y) { a = Neg(x) b = Neg(a) y = Add(a, b) }")
    renamed = {"x": "%1", "a": "@w", "b": "%0", "y": "@" + "y" * 2000}
    for names in (names for node in model.graph.node for names in (node.input, node.output)):
        names[:] = [renamed[name] for name in names]
    model.graph.input[0].name, model.graph.output[0].name = renamed["x"], renamed["y"]
    assert_array_equal(load(model)(**{"%1": [1, 2]})[renamed["y"]], [0, 0])
    assert list(ws.blobs()) == ["w"]
    assert_array_equal(ws.fetch("w"), [5, 5])


def test_a_subgraph_may_shadow_a_name(load):
    model = load("""m (float[2] x, int64 n) => (float[2] y) {
        doubled = Loop(n, , x) <body = b (int64 i, bool c, float[2] x) => (bool d, float[2] y) {
            d = Identity(c)
            y = Add(x, x)
        }>
        y = Sub(doubled, x)
    }""")
    assert_array_equal(model([1, 2], 3)["y"], [7, 14])


def test_branches_may_have_weights_of_the_same_name(load):
    model = load("""m (float[2] x, bool c) => (float[2] y) {
        y = If(c) <then_branch = t () => (z) <float[2] w = {2, 3}> { z = Mul(x, w) },
                   else_branch = e () => (z) <float[2] w = {4, 5}> { z = Mul(x, w) }>
    }""")
    assert len(set(model.parameters)) == 2
    assert [model([1, 1], c)["y"].tolist() for c in (True, False)] == [[2, 3], [4, 5]]


def test_local_functions_with_attributes_and_defaults(load):
    model = load("""m (float[2] x) => (float[2] y) {
        a = local.Leak(x)
        y = local.Twice<factor = 0.1>(a)
    }
    <domain: "local", opset_import: ["": 21]>
    Leak <slope: float = 0.5> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }
    <domain: "local", opset_import: ["local": 1]>
    Twice <factor> (x) => (y) {
        a = local.Leak<slope: float = @factor>(x)
        y = local.Leak<slope: float = @factor>(a)
    }""")
    assert_allclose(model([-200, 3])["y"], [-1, 3], rtol=1e-6)


def test_a_recursive_function_is_refused(load):
    with pytest.raises(ob.GraphError, match="recursive"):
        load("""m (float[2] x) => (float[2] y) { y = local.Again(x) }
        <domain: "local", opset_import: ["local": 1]> Again (x) => (y) { y = local.Again(x) }""")


def test_a_body_of_onnx_that_needs_inferred_types(load):
    model = load("""m (float[3, 4] x, int64[2] shape) => (y) {
        a = Relu(x)
        b = Transpose(a)
        y = CenterCropPad(b, shape)
    }""")
    x = normal(3, 4)
    assert_array_equal(model(x, [2, 1])["y"], np.maximum(x, 0).T[1:3, 1:2])


def test_errors_name_the_node(load):
    model = parse("m (float[n, k] x) => (y) { y = MatMul(x, w) }", w=normal(3, 3))
    model.graph.node[0].name = "/encoder/dense"
    with pytest.raises(ob.ShapeError, match=r"MatMul at /encoder/dense: .*\(x\).*\(w\)"):
        load(model)(normal(2, 4))


def test_outputs_may_be_inputs_weights_or_repeated(load):
    model = load("m (float[2] x) => (x, w, y, y) { y = Add(x, w) }", w=np.float32([3, 4]))
    outputs = {name: array.tolist() for name, array in model([1, 2]).items()}
    assert outputs == {"x": [1, 2], "w": [3, 4], "y": [4, 6]}
