"""Files that ONNX Runtime runs although the standard is silent, and files that nothing can run."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import outboard as ob
from support import servers
from support.onnx_models import normal, parse, save

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 8320\n"
IMAGE, MATRIX = normal(1, 1, 4, 4), normal(2, 3)


@pytest.fixture
def ws(cpu_ws):
    return cpu_ws


def assert_agrees(load, proto, **feed):
    session = servers.need_module("onnxruntime").InferenceSession(proto.SerializeToString())
    ours = load(proto)(**feed).values()
    for got, expected in zip(ours, session.run(None, feed), strict=True):
        assert_allclose(got, expected, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("nodes", "x", "constants"),
    [
        ('y = MaxPool<auto_pad="", kernel_shape=[2, 2]>(x)', IMAGE, {}),
        ('y = Conv<auto_pad="", pads=[1, 0, 1, 0]>(x, w)', IMAGE, {"w": normal(2, 1, 3, 3)}),
        ('y = ScatterND<reduction="">(x, i, u)', MATRIX, {"i": [[1]], "u": normal(1, 3, seed=1)}),
        ("y = Relu<__note=1>(x)", MATRIX, {}),
        ("y, z = Split(x, sizes)", MATRIX, {"sizes": np.zeros(0, np.int64)}),
        ("y = Concat<axis=0>(past, x)", MATRIX, {"past": normal(0, 0)}),
        ("y = Slice(x, back, end, back, back)", MATRIX, {"back": [-1], "end": [2**63 - 1]}),
        ("y = STFT(x, step, window)", normal(2, 16), {"step": 4, "window": normal(8)}),
        (
            'y = GRU<hidden_size=2, activations=["sigmoid", "TANH"]>(x, w, r)',
            normal(3, 1, 2),
            {"w": normal(1, 6, 2), "r": normal(1, 6, 2, seed=1)},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_onnx_runtime_accepts(load, nodes, x, constants):
    axes = ", ".join("?" * x.ndim)
    assert_agrees(load, parse(f"m (float[{axes}] x) => (y) {{ {nodes} }}", **constants), x=x)


def loop(declared, row):
    return parse(f"""m (int64 n, bool go, float[?, 2] x) => (last, rows) {{
        last, rows = Loop(n, go, x) <
            body = f (int64 i, bool c, float[?, 2] a) => (bool d, float[?, 2] b, {declared} row) {{
                d = Identity(c)
                b = Neg(a)
                row = {row}
            }}
        >
    }}""")


@pytest.mark.parametrize(("n", "go"), [(0, True), (3, False)])
@pytest.mark.parametrize(
    ("declared", "row", "length"),
    [
        ("float[2]", "Gather(x, i)", 0),
        ("float[2]", "Gather(x, i)", 3),
        ("int64[2, ?]", "NonZero(a)", 3),
    ],
)
def test_a_loop_of_no_trips_collects_empty_tensors(load, n, go, declared, row, length):
    assert_agrees(load, loop(declared, row), n=np.array(n), go=np.array(go), x=normal(length, 2))


def test_they_have_the_shape_that_a_trip_would_give(load):
    model = load(loop("float[?, ?]", "Abs(a)"))
    assert [model(n, True, normal(3, 2))["rows"].shape for n in (0, 1)] == [(0, 3, 2), (1, 3, 2)]


@pytest.mark.parametrize("traced", [False, True])
def test_an_input_with_a_default_may_be_given(ws, load, traced):
    model = load(
        """m (float[2, 3] x, float heat, float[3] b, int64[1] shape) => (y) {
            sum = Add(x, b)
            cooled = Div(sum, heat)
            y = Reshape(cooled, shape)
        }""",
        heat=np.float32(2),
        b=np.float32([1, 2, 3]),
        shape=[6],
    )
    assert (list(model.inputs), list(model.optional_inputs)) == (["x"], ["heat", "b", "shape"])
    assert "x: float32[2, 3], heat: float32[] = ..., " in repr(model)
    call = ws.function(lambda x, **given: model(x, **given)) if traced else model
    for given, expected in [
        ({"heat": np.float32(4)}, (MATRIX + np.float32([1, 2, 3])) / 4),
        ({"b": np.zeros(3, np.float32)}, MATRIX / 2),
        ({}, (MATRIX + np.float32([1, 2, 3])) / 2),
    ]:
        assert_array_equal(call(MATRIX, **given)["y"], expected.ravel())
    with pytest.raises(ob.ShapeError, match="for 'heat'"):
        call(MATRIX, heat=MATRIX)


@pytest.mark.parametrize("name", ["m.onnx", "m.onnx.data"])
def test_a_git_lfs_pointer_is_named(ws, tmp_path, name):
    """The pointer is longer than the data that it stands for, so it could pass for that."""
    small = parse("m (float[2] x) => (y) { y = Mul(x, w) }", w=normal(2))
    path = save(small, tmp_path / "m.onnx", external=True)
    (tmp_path / name).write_text(LFS_POINTER)
    with pytest.raises(ob.InvalidArgumentError, match="Git LFS pointer"):
        ws.load_onnx(path)
    assert ws.models() == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(float[2] x) => (y) { y = Cast<to=17>(x) }", "Cast at y has the type float8e4m3fn"),
        ("(float[2] x) => (y) { y = Cast<to=8>(x) }", "Cast at y has the type string"),
        ('() => (y) { y = Constant<value_string="a">() }', "Constant at y has the type string"),
        ("() => (y) <float8e5m2[1] w = {1}> { y = Identity(w) }", "'w' has the type float8e5m2"),
        ("(complex64[2] x) => (y) { y = Identity(x) }", "'x' has the type complex64"),
    ],
)
def test_a_dtype_that_we_lack_is_named_at_load(ws, tmp_path, text, message):
    with pytest.raises(ob.DtypeError, match=f"{message}, which is not supported"):
        ws.load_onnx(save(parse(f"m {text}"), tmp_path / "m.onnx"))
