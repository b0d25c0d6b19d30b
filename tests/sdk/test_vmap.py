"""`ob.vmap` against NumPy and against Python loops."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import outboard as ob
from outboard._src.tracing.trace import Trace
from support import onnx_models
from support.graphs import block, op, registered
from support.table import node


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def looped(function, in_axes=None):
    """What `vmap` stands for."""

    def run(*args):
        pairs = list(zip(args, in_axes or [0] * len(args), strict=True))
        size = next(len(x) for x, axis in pairs if axis == 0)
        rows = [function(*(x if axis is None else x[k] for x, axis in pairs)) for k in range(size)]
        return ob.stack(rows)

    return run


def assert_like_a_loop(ws, function, *args, in_axes=None):
    """Compare the result, and the gradients that flow through it and that are taken within."""

    def run(mapping, *args):
        y = mapping(function)(*args)
        floats = [k for k, x in enumerate(args) if x.dtype.kind == "f"]
        outer = ob.grad(ob.sin(y).sum(), [args[k] for k in floats])

        def inner(*args):
            found = ob.grad(ob.sin(function(*args)).sum(), [args[k] for k in floats])
            return ob.concatenate([g.reshape(-1) for g in found])

        return [y, *outer, mapping(inner)(*args)]

    got = ws.function(lambda *xs: run(lambda f: ob.vmap(f, in_axes or 0), *xs))(*args)
    want = ws.function(lambda *xs: run(lambda f: looped(f, in_axes), *xs))(*args)
    for ours, theirs in zip(got, want, strict=True):
        assert_allclose(ours, theirs, 1e-9, 1e-12, equal_nan=False, strict=True)


@pytest.fixture
def all_at_once(monkeypatch):
    """Make the server refuse a function that it would lower example by example."""
    add_node = Trace.add_node

    def strictly(trace, domain, operator, inputs, attributes, *args, **kwargs):
        more = {"strict": True} if operator == "Vmap" else {}
        return add_node(trace, domain, operator, inputs, {**attributes, **more}, *args, **kwargs)

    monkeypatch.setattr(Trace, "add_node", strictly)


def test_axes_follow_the_nesting_of_arguments_and_results(ws, all_at_once):
    def function(pair, named, scale, flag, gap, *, offset):
        assert (flag, gap) == ("plain", None)
        return {"y": (pair[0] + pair[1] * named["a"]) * scale + offset, "b": [named["b"], None, 2]}

    in_axes = ((0, -1), {"b": 1, "a": None}, None, None, 0)
    mapped = ob.vmap(function, in_axes, out_axes={"y": -1, "b": 0})
    x, y, a, b, offset = normal(4, 3), normal(3, 4, seed=1), normal(3), normal(2, 4, 5), normal(4)
    got = ws.function(mapped)((x, y), {"a": a, "b": b}, 2.0, "plain", None, offset=offset)
    assert_allclose(got["y"], ((x + y.T * a) * 2 + offset[:, None]).T)
    assert_array_equal(got["b"][0], b.transpose(1, 0, 2))
    assert got["b"][1] is None
    assert got["b"][2].tolist() == [2] * 4


@pytest.mark.parametrize(
    ("settings", "args", "message"),
    [
        ({"in_axes": None}, [normal(2)], "needs an argument to map"),
        ({"in_axes": (0, 0)}, [normal(2)], r"in_axes has \(0, 0\) for a tuple of 1"),
        ({"in_axes": ({"a": 0},)}, [{"b": normal(2)}], r"for a dict with the keys \['b'\]"),
        ({"in_axes": 0.5}, [normal(2)], "an axis in in_axes"),
        ({"out_axes": None}, [normal(2)], "out_axes cannot be None"),
        ({}, [normal(2), normal(3)], "different lengths: 2 and 3"),
        ({}, [normal(2), 1.0], "axis 0 is out of range"),
        ({}, [normal(2), "text"], "is not supported"),
    ],
)
def test_bad_axes_are_refused(ws, settings, args, message):
    with pytest.raises(ob.InvalidArgumentError, match=message):
        ws.function(ob.vmap(lambda *xs: xs[0], **settings))(*args)


def test_any_number_of_examples_works(ws, all_at_once):
    ws["w"] = w = normal(3, 2)

    @ws.function
    def step(x):
        y = ob.vmap(lambda row: ob.tanh(row @ ws["w"]).reshape(row.shape[0] - 1, 1))(x)
        return y, ob.grad(y.sum(), ws["w"])

    for size in (3, 0, 1, 5, 2, 1, 0):
        y, gradient = step(x := normal(size, 3))
        assert_allclose(y, np.tanh(x @ w)[..., None], strict=True)
        assert_allclose(gradient, x.T @ (1 - np.tanh(x @ w) ** 2))


def test_nested_maps(ws, all_at_once):
    def distance(a, b):
        return ob.cond(a[0] > b[0], lambda: ob.sort(a - b) @ a, lambda: ob.take(a * b, b.argmax()))

    def table(a, b):
        return ob.vmap(distance, (None, 0))(a, b)

    a, b = normal(3, 4), normal(2, 4, seed=1)
    want = [[np.sort(x - y) @ x if x[0] > y[0] else (x * y)[y.argmax()] for y in b] for x in a]
    assert_allclose(ws.function(ob.vmap(table, (0, None)))(a, b), want)
    assert_like_a_loop(ws, table, a, b, in_axes=(0, None))


def test_each_example_has_its_own_gradient_of_a_blob_and_of_what_made_its_input(ws, all_at_once):
    ws["v"], ws["w"] = v, w = normal(3, 4), normal(4, seed=1)

    @ws.function
    def step(x):
        return ob.vmap(lambda h: ob.grad((h @ ws["w"]) ** 2, [ws["v"], ws["w"]]))(x @ ws["v"])

    x = normal(5, 3, seed=2)
    of_v, of_w = step(x)
    assert_allclose(of_v, np.einsum("n,ni,j->nij", 2 * x @ v @ w, x, w))
    assert_allclose(of_w, np.einsum("n,nj->nj", 2 * x @ v @ w, x @ v))


def test_eager_use_keeps_a_history_of_arguments_closures_and_parameters(ws):
    x, c, w = normal(4, 3), normal(3, seed=1), normal(3, seed=2)
    ws["w"], ws["one"] = w, np.float64(1)
    tensor, enclosed = ws.tensor(x).requires_grad_(), ws.tensor(c).requires_grad_()
    y = ob.vmap(lambda row, k: k * (row * enclosed) @ ws.parameter("w") * ws["one"])(
        tensor, np.ones(4)
    )
    assert_allclose(y.numpy(), x * c @ w)
    ws["one"] = np.float64(7)
    y.sum().backward(retain_graph=True)
    assert_allclose(tensor.grad.numpy(), np.tile(c * w, (4, 1)))
    assert_allclose(enclosed.grad.numpy(), x.sum(0) * w)
    ob.optim.SGD(ws, ["w"], lr=1.0).minimize(y.sum())
    assert_allclose(ws["w"].numpy(), w - x.sum(0) * c)
    with ws:
        assert not ob.vmap(lambda row: row * ws["one"])(x).requires_grad


def test_models_and_saved_functions_are_mapped(ws, tmp_path, all_at_once):
    model = ws.load_onnx(onnx_models.save(onnx_models.dense(), tmp_path / "dense.onnx"))
    x = onnx_models.normal(3, 2, 64)
    ws.function(lambda y: y - y.mean()).save("centred", onnx_models.normal(2, 32))
    centred = ws.load_function("centred")
    mapped = ob.vmap(lambda rows: centred(model(rows)["y"]))
    want = onnx_models.dense_output(x)
    want -= want.mean((1, 2), keepdims=True)
    assert_allclose(ws.function(mapped)(x), want, atol=1e-5)
    assert_allclose(mapped(ws.tensor(x)).numpy(), want, atol=1e-5)


def test_a_branch_that_is_not_taken_neither_fails_nor_makes_nan(ws, all_at_once):
    def function(x, index, w):
        def taken():
            ob.check(x[0] > 0, "not positive")
            return ob.sqrt(x[0] * w[0] ** 2) * ob.log(x[0]) * w[index]

        return ob.cond(x[0] > 0, taken, lambda: x[1] * w[1])

    w = normal(3)
    for first in ([2.0, -1, 0, 3], [-2.0, -1, 0, -3], [1.0, 2, 3, 4]):
        x = np.stack([first, normal(4)], 1)
        indices = np.where(x[:, 0] > 0, 2, 99)
        assert_like_a_loop(ws, function, x, indices, w, in_axes=(0, 0, None))


def test_a_custom_gradient_in_a_branch_counts_only_for_the_examples_that_take_it(ws, all_at_once):
    @ob.custom_gradient
    def scaled(x, w):
        return x * w, lambda g: (g * w, g / ob.abs(g))

    def function(x, w):
        return ob.cond(x > 0, lambda: ob.cond(x > 1, lambda: scaled(x, w), lambda: x), lambda: -x)

    assert_like_a_loop(ws, function, np.array([-1, 0.5, 2, 3]), np.array(0.3), in_axes=(0, None))


def test_a_function_is_traced_again_when_what_it_encloses_changes(ws):
    step, scale = ws.function(ob.vmap(lambda x: x * scale)), 2
    assert step(np.ones(2)).tolist() == [2, 2]
    scale = 3
    assert step(np.ones(2)).tolist() == [3, 3]


def test_a_result_past_the_limit_on_ranks_is_made_example_by_example(ws):
    x = normal(2, 3)
    step = ws.function(ob.vmap(lambda row: ob.sin(row.reshape(3, *[1] * 15)).reshape(3)))
    assert_allclose(step(x), np.sin(x))


def test_a_shared_fault_in_a_branch_counts_only_if_an_example_takes_it(ws, all_at_once):
    function = ob.vmap(lambda x, w, k: ob.cond(x > 0, lambda: w[k], lambda: x), (0, None, None))
    step = ws.function(function)
    assert step(np.array([-1.0, -2]), normal(2), np.array(5)).tolist() == [-1, -2]
    with pytest.raises(ob.IndexOutOfRangeError, match="index 5 is out of range"):
        step(np.array([-1.0, 2]), normal(2), np.array(5))


def test_each_example_leaves_a_while_loop_when_its_own_condition_fails(ws, all_at_once):
    def total(count, row):
        def body(k, subtotal):  # With `k == count`, the inner loop would never end.
            n = ob.while_loop(lambda n: n != count - 1, lambda n: n + 1, k)
            return k + 1, subtotal + row[k] * n

        return ob.while_loop(lambda k, _: k < count, body, (0, np.float64(0)))

    counts, rows = np.array([2, 0, 4, 1]), normal(4, 4)
    trips, totals = ws.function(ob.vmap(total))(counts, rows)
    assert_array_equal(trips, counts)
    assert_allclose(totals, [row[:n].sum() * (n - 1) for n, row in zip(counts, rows, strict=True)])


def test_gradients_follow_each_example_through_a_while_loop(ws):
    def function(x, w):
        return ob.while_loop(lambda y: y > 1.5, lambda y: ob.sqrt(y - 1.5) * w, x)

    x = np.array([1.0, 9, 400, 1.7])
    assert_like_a_loop(ws, function, x, np.array(1.1), in_axes=(0, None))


@pytest.mark.parametrize("in_axes", [(0, None, None), (None, 0, None), (None, None, 0), (0, 0, 0)])
def test_a_scan_with_a_branch_and_recomputation(ws, all_at_once, in_axes):
    def function(h, xs, w):
        def body(carry, x):
            h, count = carry
            h = ob.recompute(lambda: ob.tanh(h @ w + x))()
            return (ob.cond(h[0] > 0, lambda: h * count, lambda: -h), count + 1), (h, 2 * x)

        (last, count), (hs, doubled) = ob.scan(body, (h, np.float64(1)), xs, reverse=True)
        return last * count + hs * doubled

    shapes = [(3,), (4, 3), (3, 3)]
    args = [normal(*(s if k is None else (2, *s))) for s, k in zip(shapes, in_axes, strict=True)]
    assert_like_a_loop(ws, function, *args, in_axes=in_axes)


@pytest.mark.parametrize("in_axes", [(0, None, None), (None, 0, 0), (None, None, 0), (0, 0, 0)])
@pytest.mark.parametrize("mask_shape", [(3, 3), (2, 4, 1, 3)])
def test_attention_with_shared_and_mapped_operands(ws, all_at_once, in_axes, mask_shape):
    def function(q, kv, bias):
        spelled_out = ob.softmax(q[:, :2] @ kv.mT / 2, axis=-1) @ kv
        return ob.attention(q, kv, 2 * kv, mask=bias, causal=True)[:, 1:3] + spelled_out

    shapes = [(2, 4, 3, 5), (2, 2, 3, 5), mask_shape]
    args = [normal(*(s if k is None else (3, *s))) for s, k in zip(shapes, in_axes, strict=True)]
    assert_like_a_loop(ws, function, *args, in_axes=in_axes)


def test_guards_and_checks_keep_their_messages(ws, all_at_once):
    def function(row, index):
        ob.check(row[0] >= 0, "a negative row")
        return row[index]

    step = ws.function(ob.vmap(function))
    with pytest.raises(ob.IndexOutOfRangeError, match=r"test_vmap.*index 3 is out .* of size 3"):
        step(np.ones((2, 3)), np.array([3, 0]))
    with pytest.raises(ob.CheckError, match="a negative row"):
        step(np.array([[1.0, 1, 1], [-1, 1, 1]]), np.array([0, 0]))


def test_a_function_that_reads_its_example_is_lowered_for_each(ws):
    assert_like_a_loop(ws, lambda x: (x[x > 0] ** 2).sum(), normal(3, 6))
    step = ws.function(ob.vmap(lambda x: x[x > 0]))
    assert step(np.array([[1, -2, 3], [-4, 5, 6]])).tolist() == [[1, 3], [5, 6]]
    with pytest.raises(ob.ShapeError, match=r"example 0 gives int64\[2\], and example 1 .*\[1\]"):
        step(np.array([[1, -2, 3], [-4, -5, 6]]))


def test_shared_values_may_be_read(ws, all_at_once):
    def function(x, mask, flag):
        return ob.cond(flag, lambda: x[mask], lambda: x)

    step, x = ws.function(ob.vmap(function, (0, None, None))), normal(2, 3)
    assert_array_equal(step(x, np.array([True, False, True]), np.array(True)), x[:, ::2])
    with pytest.raises(ob.DataDependentError, match="differs between examples"):
        ws.function(ob.vmap(lambda x: x[x > 0].sum()))(x)
    with pytest.raises(ob.DataDependentError, match="draws random numbers"):
        ws.function(ob.vmap(lambda x: ob.random.normal(3)))(x)


def test_examples_draw_numbers_of_their_own_however_they_are_lowered(ws):
    def drawn(size, reads):
        def function(x):
            rest = x[x > 0].sum() if reads else x.sum()
            inner = ob.vmap(lambda _: ob.random.uniform(2, dtype=np.float64))(x)
            return ob.concatenate([ob.random.uniform((1, 2), seed=1), inner]) + 0 * rest

        ws.seed(3)
        step = ws.function(lambda x: (ob.vmap(function)(x), ob.random.uniform(2)))
        (first, after), (second, _) = (step(np.ones((size, 2))) for _ in range(2))
        return np.stack([first, second]), after

    numbers, after = drawn(3, reads=False)
    assert len(np.unique(numbers)) == numbers.size
    assert_array_equal(drawn(3, reads=True)[0], numbers)
    assert_array_equal(drawn(2, reads=False)[0], numbers[:, :2])
    ws.seed(3)
    once = ws.function(lambda: [ob.random.uniform(2), ob.random.uniform(2)])
    assert_array_equal(once()[1], after)


def test_gradients_see_the_numbers_that_were_drawn(ws):
    @ws.function
    def step(x):
        def dropped(row):
            y = ob.recompute(lambda: ob.random.dropout(row, 0.5))()
            weights = ob.attention(row[None, None], row[None, None], row[None, None], dropout=0.5)
            return y, ob.grad(y.sum(), row), weights

        y, inner, weights = ob.vmap(dropped)(x)
        return y, inner, ob.grad(y.sum(), x), weights

    y, inner, outer, weights = step(np.ones((3, 8, 8), np.float32))
    assert_array_equal(inner, y)
    assert_array_equal(outer, y)
    assert not np.array_equal(y[0], y[1])
    assert not np.array_equal(weights[0], weights[1])


def test_no_blob_is_assigned(ws):
    ws["total"] = np.zeros(())

    def function(x):
        ws["total"] += x

    with pytest.raises(ob.TracingError, match="each example would assign the blob 'total'"):
        ws.function(ob.vmap(function))(normal(2))
    body = block("row", [op("@total", "outboard.Assign", "row")], "row")
    graph = block("x", [op("y", "outboard.Vmap", "x", body=body, in_axes=[0])], "y")
    with pytest.raises(ob.GraphError, match="each example would assign the blob 'total'"):
        registered(ws, graph)(normal(2))
    assert ws["total"].item() == 0


def test_the_operator_passes_further_inputs_whole(ws):
    body = block("row w", [op("y", "MatMul", "row w")], "y")
    x, w = normal(3, 4), normal(3, 2)
    assert_allclose(ws.function(node("outboard.Vmap", body=body, in_axes=[1]))(x, w), x.T @ w)
    with pytest.raises(ob.GraphError, match="needs from 1 to 2 in_axes"):
        ws.function(node("outboard.Vmap", body=body, in_axes=[0, 0, 0]))(x, w)


def test_a_map_within_a_scan_has_second_derivatives(ws):
    def function(mapping, xs, w):
        def body(h, x):
            each = mapping(lambda a, b: ob.grad(ob.cond(a > 0, ob.sin, ob.exp, a * b * w), w))
            return each(h, x), None

        first = ob.grad(ob.scan(body, xs[0], xs)[0].sum(), w)
        return first, ob.grad(first, w)

    args = normal(3, 2) / 2, np.array(0.4)
    got, want = (ws.function(partial(function, m))(*args) for m in (ob.vmap, looped))
    assert_allclose(got, want)


def test_slices_at_each_example_s_offset_are_clamped_as_in_a_loop(ws):
    step, x = ws.function(ob.vmap(lambda row, k: row[k : k + 2].sum())), normal(2, 4)
    assert_allclose(step(x, np.array([0, 2])), [x[0, :2].sum(), x[1, 2:].sum()])
    assert_allclose(step(x, np.array([3, 1])), [x[0, 3], x[1, 1:3].sum()])


def test_find_nans_sees_only_the_paths_that_are_taken(ws, all_at_once):
    @ws.function
    def step(x):
        with ob.find_nans():
            return ob.vmap(lambda a: ob.cond(a > -5, lambda: ob.sqrt(a), lambda: a))(x)

    assert step(np.array([4.0, -9])).tolist() == [2, -9]
    with pytest.raises(ob.CheckError, match=r"Sqrt at .*test_vmap"):
        step(np.array([4.0, -1]))


def test_an_optimizer_leaves_alone_what_no_example_uses(ws):
    ws["a"], ws["b"] = np.float64(1), np.float64(1)
    optimizer = ob.optim.SGD(ws, ["a", "b"], lr=0.5, weight_decay=1.0)

    @ws.function
    def step(x):
        each = ob.vmap(lambda x: ob.cond(x > 0, lambda: x * ws["a"], lambda: x * ws["b"]))
        optimizer.minimize(each(x).sum())

    step(np.array([1.0, 2]))
    assert (ws["a"].item(), ws["b"].item()) == (-1, 1)


def test_a_map_of_checks_alone_fails_eagerly_and_once_saved(ws):
    checked = ob.vmap(lambda x: ob.check(x > 0, "not positive"))
    ws.function(checked).save("checked", np.ones(2))
    for function in (checked, ws.load_function("checked")):
        assert function(ws.tensor(np.ones(2))) is None
        with pytest.raises(ob.CheckError, match="not positive"):
            function(ws.tensor(np.array([1.0, 0])))


def test_an_update_that_would_be_lost_is_refused_eagerly_too(ws):
    ws["total"] = np.zeros(2)

    def function(x):
        total = ws["total"]
        total += x
        return total

    for mapped in (ws.function(ob.vmap(function)), ob.vmap(function)):
        with pytest.raises(ob.TracingError, match="total"):
            mapped(ws.tensor(np.ones(3)))


@pytest.mark.parametrize(
    ("in_axes", "scale", "message"),
    [
        ((0, None), 2.0, "1 positional argument.* 'scale' by position"),
        (0, 2.0, "keyword argument 'scale' along its first axis.* by position"),
        (0, np.float32(2), "keyword argument 'scale' along its first axis"),
        (0, "mean", "keyword argument 'scale' along its first axis"),
    ],
)
def test_a_keyword_argument_that_cannot_be_mapped_is_named(ws, in_axes, scale, message):
    mapped = ob.vmap(lambda x, scale: x * scale, in_axes)
    with pytest.raises(ob.InvalidArgumentError, match=message):
        ws.function(lambda x: mapped(x, scale=scale))(np.ones(3))
    with pytest.raises(ob.InvalidArgumentError, match=message):
        mapped(ws.tensor(np.ones(3)), scale=scale)


def test_a_keyword_argument_may_have_a_shape_that_depends_on_data(ws):
    doubled = ws.function(lambda x: ob.vmap(lambda y: 2 * y)(y=x[x > 0]))
    assert doubled(np.array([1, -1, 3])).tolist() == [2, 6]
