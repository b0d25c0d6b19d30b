"""Weights of 4 bits give ONNX Runtime's results, and stay packed wherever they are."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import outboard as ob
from support import servers
from support.onnx_models import normal, parse, save

onnxruntime = servers.need_module("onnxruntime")

INT4, UINT4 = ml_dtypes.int4, ml_dtypes.uint4
IDS = np.array([[3, 0, 76, 3], [9, -1, 5, 1]])


def codes(*shape, dtype=INT4, seed=0):
    return np.random.default_rng(seed).integers(0, 16, shape).astype(dtype)


def theirs(model, **feeds):
    options = onnxruntime.SessionOptions()  # Its optimiser would round activations to 8 bits.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)[0]


def assert_close(got, expected):
    assert_allclose(got, expected, rtol=0, atol=2e-5 * np.abs(expected).max())


def quantized(form, is_symmetric):
    """Return a small language model, whose extents fill neither whole blocks nor whole bytes."""
    from onnxruntime.quantization import QuantFormat
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model = parse(
        """m (int64[b, t] ids) => (float[b, t, 77] y) {
            [embed] x = Gather(table, ids)
            [up] a = MatMul(x, w1)
            h = Tanh(a)
            [down] y = MatMul(h, w2)
        }""",
        table=normal(77, 128),
        w1=normal(128, 200, seed=1) / 11,
        w2=normal(200, 77, seed=2),
    )
    quantizer = MatMulNBitsQuantizer(
        model,
        block_size=32,
        is_symmetric=is_symmetric,
        quant_format=QuantFormat[form],
        op_types_to_quantize=("MatMul", "Gather") if form == "QOperator" else ("MatMul",),
    )
    quantizer.process()
    return quantizer.model.model


@pytest.mark.parametrize("is_symmetric", [False, True])
@pytest.mark.parametrize("form", ["QOperator", "QDQ"])
def test_what_the_quantizer_of_onnx_runtime_writes(ws, tmp_path, form, is_symmetric):
    proto = quantized(form, is_symmetric)
    copy = onnx.ModelProto.FromString(proto.SerializeToString())
    model = ws.load_onnx(save(copy, tmp_path / "m.onnx", external=is_symmetric))
    for ids in (IDS, IDS[:1, :1], IDS[:, :1]):
        assert_close(model(ids)["y"], theirs(proto, ids=ids))
    packed = [ws.fetch(blob) for blob in model.blobs if "/w" in blob]
    assert [array.dtype for array in packed] == [np.uint8] * 2
    assert sum(array.nbytes for array in packed) <= (128 * 200 + 224 * 77) // 2

    model.export(tmp_path / "out.onnx")
    exported = onnx.load(tmp_path / "out.onnx").graph.initializer
    for before, after in zip(proto.graph.initializer, exported, strict=True):
        assert_array_equal(*map(onnx.numpy_helper.to_array, (before, after)), strict=True)


@pytest.mark.parametrize("dtype", [INT4, UINT4])
@pytest.mark.parametrize(
    ("shape", "axis", "block_size", "scales"),
    [
        ((70, 33), 0, 16, (5, 33)),
        ((33, 70), 1, 7, (33, 10)),
        ((70, 33), 0, 0, (70,)),
        ((70, 33), -1, 0, (33,)),
        ((70, 33), 1, 0, ()),
        ((7,), 0, 0, (7,)),
        ((4, 3, 5), 0, 0, (4,)),
        ((4, 7, 5), 1, 3, (4, 3, 5)),
        ((4, 3, 9), 2, 4, (4, 3, 3)),
    ],
)
def test_every_way_of_scaling(load, dtype, shape, axis, block_size, scales):
    text = f"""m () => (y) {{
        y = DequantizeLinear<axis = {axis}, block_size = {block_size}>(w, s, z)
    }}"""
    weights = {"w": codes(*shape, dtype=dtype), "z": codes(*scales, dtype=dtype, seed=1)}
    proto = parse(text, s=np.float32(normal(*scales)), **weights)
    assert_close(load(proto)()["y"], theirs(proto))


@pytest.mark.parametrize(("axis", "blocks"), [(0, (5, 48)), (1, (70, 3))])
@pytest.mark.parametrize(
    ("use", "x"),
    [
        ("MatMul(x, w)", normal(1, 70)),
        ("MatMul(x, w)", normal(3, 4, 70)),
        ("MatMul(w, x)", normal(48, 2)),
        ("Gemm<transB = 1, alpha = 0.5>(x, w)", normal(9, 48)),
        ("Gather(w, x)", IDS % 70),
        ("Gather<axis = 1>(w, x)", IDS % 48),
    ],
)
def test_every_way_of_reading(load, axis, blocks, use, x):
    text = f"""m ({"float" if x.dtype == np.float32 else "int64"}[] x) => (y) {{
        w = DequantizeLinear<axis = {axis}, block_size = 16>(q, s, z)
        y = {use}
    }}"""
    proto = parse(text, q=codes(70, 48), s=normal(*blocks), z=codes(*blocks, seed=1))
    assert_close(load(proto)(x)["y"], theirs(proto, x=x))


@pytest.fixture(scope="module")
def small_ws(tmp_path_factory):
    with servers.TeamServer(tmp_path_factory.mktemp("data"), "--memory", "20MiB") as server:
        yield server.connect("ada").workspace("w")


def layers(count, size):
    """Return a stack of products, each of which is followed by a branch that ends a segment."""
    weights = {f"q{k}": codes(size, size, seed=k) for k in range(count)}
    lines = [
        f"w{k} = DequantizeLinear<axis = 0, block_size = 32>(q{k}, s)" for k in range(count)
    ] + [f"h{k + 1} = MatMul(h{k}, w{k})" for k in range(count)]
    text = f"""m (float[n, {size}] h0) => (y) {{
        {" ".join(lines)}
        total = ReduceL1<keepdims = 0>(h{count})
        is_any = Cast<to = 9>(total)
        y = If(is_any) <
            then_branch = a () => (u) {{ u = Tanh(h{count}) }},
            else_branch = b () => (v) {{ v = Identity(h0) }}
        >
    }}"""
    scales = normal(size // 32, size) / size**0.5 / 5
    dense = [q.astype(np.float32) * scales.repeat(32, 0) for q in weights.values()]
    return parse(text, s=scales, **weights), dense


@pytest.mark.parametrize("rows", [1, 40])
def test_gradients_pass_weights_that_would_not_fit_unpacked(small_ws, tmp_path, rows):
    proto, dense = layers(6, 1536)
    x = normal(rows, 1536)
    model = small_ws.load_onnx(save(proto, tmp_path / "m.onnx"), replace=True)
    gradient = small_ws.function(lambda x: ob.grad(model(x)["y"].sum(), x))(x)
    product = np.linalg.multi_dot([x, *dense])
    expected = np.linalg.multi_dot([1 - np.tanh(product) ** 2, *(w.T for w in dense[::-1])])
    assert_close(gradient, expected)


def test_a_loop_reads_weights_that_would_not_fit_unpacked(small_ws, tmp_path):
    text = """m (float[n, 3072] x) => (y) {
        w = DequantizeLinear<axis = 0, block_size = 32>(q, s)
        y = MatMul(x, w)
    }"""
    q, s, x = codes(3072, 3072), normal(96, 3072) / 300, normal(2, 3072)
    model = small_ws.load_onnx(save(parse(text, q=q, s=s), tmp_path / "m.onnx"), replace=True)

    @small_ws.function
    def step(x):
        y, _ = ob.scan(lambda h, _: (model(h)["y"], h), x, ob.arange(3))
        return y, ob.grad(y.sum(), x)

    y, gradient = step(x)
    w = q.astype(np.float32) * s.repeat(32, 0)
    assert_close(y, x @ w @ w @ w)
    assert_close(gradient, np.ones_like(x) @ w.T @ w.T @ w.T)


def test_unpacked_weights_have_a_gradient_through_a_loop(ws, tmp_path):
    text = """m (float[2, 32] s) => (w) {
        w = DequantizeLinear<axis = 0, block_size = 16>(q, s)
    }"""
    model = ws.load_onnx(save(parse(text, q=codes(32, 32)), tmp_path / "m.onnx"))

    @ws.function
    def step(x, s):
        w = model(s)["w"]
        y, _ = ob.scan(lambda h, _: (h @ w, None), x, length=2)
        return ob.grad(y.sum(), w), ob.grad((x @ w @ w).sum(), w)

    assert_close(*step(normal(3, 32), normal(2, 32)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y = QuantizeLinear(s, s, q)", "'q' has the type int4, which is supported only as"),
        ("y = DequantizeLinear(q, s, u)", "'q' and its zero points differ in type"),
        ("y = ConstantOfShape<value = int4[1] {1}>(s)", "has the type int4"),
    ],
)
def test_other_uses_are_refused(load, text, message):
    with pytest.raises(ob.DtypeError, match=message):
        load(f"m () => (y) {{ {text} }}", q=codes(1), u=codes(1, dtype=UINT4), s=normal(1))
