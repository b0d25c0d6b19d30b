import numpy as np
import pytest

import outboard as ob
from support import servers

X = np.float32([[1, 2, 3], [4, 5, 6]])


def assert_equal(tensor, expected):
    np.testing.assert_allclose(np.asarray(tensor), expected, rtol=1e-6)


def test_operations_run_at_once_and_convert(ws):
    x = ws.tensor(X)
    y = np.exp(X - x) + 2 * x.T.sum(0, keepdims=True).T
    assert (y.shape, y.dtype, len(y)) == ((2, 3), np.float32, 2)
    assert_equal(y, [[13] * 3, [31] * 3])
    assert x[x > 4].tolist() == [5, 6]
    assert (float(x[0, 1]), int(x.argmax()), bool(x.min() > 1), f"{x.mean():.1f}") == (
        2,
        5,
        False,
        "3.5",
    )
    assert [row.tolist() for row in x] == X.tolist()
    assert ws.tensor([0.1], np.float64).item() == 0.1


def test_an_operation_raises_at_the_call_that_is_wrong(ws):
    x = ws.tensor(X)
    for wrong, error, message in [
        (lambda: x @ x, ob.ShapeError, "3 != 2"),
        (lambda: x[np.array([2])], ob.IndexOutOfRangeError, "index 2"),
        (lambda: x.astype(np.uint8) + 300, ob.DtypeError, "300 is out of range for uint8"),
        (lambda: bool(x), ob.ShapeError, "not one number"),
        (lambda: ob.zeros(3), ob.InvalidArgumentError, "with ws:"),
        (lambda: ob.check(x < 6, "too large"), ob.CheckError, "too large"),
    ]:
        with pytest.raises(error, match=message):
            wrong()
    assert np.asarray(x.astype(np.uint8) < 300).all()


def test_an_operation_without_a_tensor_runs_in_the_enclosing_workspace(ws, client):
    other = client.workspace("other")
    with other, ws:
        x = ob.arange(3) + ob.ones(3)
    ws["x"] = x
    assert_equal(ws.fetch("x"), [1, 2, 3])
    assert x._held.workspace == ws.name


def test_tensors_print_as_arrays_do(ws):
    assert repr(ws.tensor([1.5, 2], requires_grad=True)) == (
        "Tensor([1.5, 2. ], dtype=float32, requires_grad=True)"
    )
    large = np.arange(3 * 40 * 50).reshape(3, 40, 50)
    shown = np.array2string(large, separator=", ", prefix="Tensor(")
    assert repr(ws.tensor(large)) == f"Tensor({shown}, shape=(3, 40, 50), dtype=int64)"


def test_a_tensor_keeps_its_value_when_its_blob_changes(ws):
    ws.feed("w", X)
    before = ws["w"]
    ws["w"] = before + 1
    middle = ws["w"]
    ws.function(lambda: ws.__setitem__("w", 2 * ws["w"]))()
    assert_equal(ws.fetch("w"), 2 * X + 2)
    ws.feed("w", -X)
    ws.delete("w")
    assert_equal(before, X)
    assert_equal(middle, X + 1)


def test_backward_accumulates_into_leaves(ws):
    x, unused = ws.tensor(X, requires_grad=True), ws.tensor(1.0, requires_grad=True)
    hidden = x * x
    y = (hidden * x.detach() + hidden).sum()
    y.backward(retain_graph=True)
    assert_equal(x.grad, 2 * X * X + 2 * X)
    y.backward()
    assert_equal(x.grad, 4 * X * X + 4 * X)
    assert (hidden.grad, unused.grad, x.grad.requires_grad) == (None, None, False)
    with pytest.raises(ob.AutogradError, match="retain_graph=True"):
        y.backward()
    x.grad = None
    (3 * x).backward(X)
    assert_equal(x.grad, 3 * X)


def test_misuse_of_autograd_is_explained(ws):
    x = ws.tensor(X, requires_grad=True)
    with ob.no_grad():
        untracked = x.sum()
    for wrong, error, message in [
        (untracked.backward, ob.AutogradError, "no_grad"),
        ((x * 2).backward, ob.ShapeError, "not a scalar"),
        (lambda: ob.grad(x.sum(), ws.tensor(X)), ob.AutogradError, "requires_grad_"),
        (lambda: ws.tensor([1], requires_grad=True), ob.DtypeError, "only floats"),
        (lambda: x.__iadd__(1), ob.AutogradError, "no_grad"),
    ]:
        with pytest.raises(error, match=message):
            wrong()


def test_an_update_in_place_trains_and_spares_earlier_histories(ws):
    parameters = [ws.tensor(3.0, requires_grad=True)]
    earlier = parameters[0] ** 2
    for _ in range(2):
        (parameters[0] ** 2).backward()
        with ob.no_grad():
            for w in parameters:
                w -= 0.25 * w.grad
                w.grad = None
    assert parameters[0].item() == 0.75
    earlier.backward()
    assert parameters[0].grad.item() == 6


def test_a_history_keeps_the_host_arrays_as_they_were(ws):
    x, factor = ws.tensor(X, requires_grad=True), X.copy()
    y = (x * factor).sum()
    factor[:] = 0
    y.backward()
    assert_equal(x.grad, X)


def test_the_same_code_runs_eagerly_and_as_a_graph(ws):
    def curvature(x):
        hidden = ob.sin(x.requires_grad_())
        with ob.no_grad():
            scale = x * 2
        slope = ob.grad((scale * hidden**3)[x > 2].sum(), hidden)
        return ob.grad(slope.sum(), [hidden, x])

    by_hidden = 12 * X * np.sin(X) * (X > 2)
    for result in (curvature(ws.tensor(X)), ws.function(curvature)(X)):
        assert_equal(result[0], by_hidden)
        assert_equal(result[1], by_hidden * np.cos(X))


def test_functions_take_capture_and_give_eager_tensors(ws):
    offset = ws.tensor(X)
    shifted = ws.function(lambda x: {"y": x * x + offset})
    assert isinstance(shifted(X)["y"], np.ndarray)
    y = shifted(ws.tensor(X))["y"]
    assert isinstance(y, ob.Tensor)
    assert_equal(y, X * X + X)
    assert_equal(next(iter(shifted.map([(offset,)])))["y"], X * X + X)
    x = ws.tensor(X, requires_grad=True)
    shifted(x)["y"].sum().backward()
    assert_equal(x.grad, 2 * X)


def test_a_gradient_through_dropout_uses_the_forward_mask(ws):
    x = ws.tensor(np.ones(200, np.float32), requires_grad=True)
    y = ob.random.dropout(x, 0.5)
    y.sum().backward()
    traced = ws.function(lambda x: (y := ob.random.dropout(x, 0.5), ob.grad(y.sum(), x)))
    for result, gradient in [(y, x.grad), traced(np.ones(200, np.float32))]:
        assert set(np.asarray(result)) == {0, 2}
        assert_equal(gradient, np.asarray(result))


def test_seeding_a_workspace_repeats_its_draws(ws):
    def draws():
        ws.seed(7)
        with ws:
            return [ob.random.normal(3).tolist(), ob.random.normal(3).tolist()]

    first = draws()
    assert first == draws()
    assert first[0] != first[1]


def test_renorm_eagerly(ws):
    x = ws.tensor([[[2, 2, -2], [3, 0.3, 3]], [[2, -8, 2], [3.1, 3.7, 3]]], requires_grad=True)
    values = np.asarray(x).astype(np.float64)
    norms = np.abs(values).sum((0, 1))
    for axis in (2, -1):
        y = ob.renorm(x, 1.0, axis, 2.05)
        np.testing.assert_allclose(y, values * 2.05 / norms, rtol=1e-5)
    y.mean().backward(retain_graph=True)
    expected = 2.05 / norms * (1 - values.sum((0, 1)) * np.sign(values) / norms) / 12
    np.testing.assert_allclose(x.grad, expected, rtol=1e-5, atol=1e-8)
    for axis in (8, -4):
        with pytest.raises(ob.ShapeError, match="out of range"):
            ob.renorm(x, 1.0, axis, 2.05)
    empty = ws.tensor(np.zeros((2, 0, 3)), requires_grad=True)
    ob.renorm(empty, 1.0, 2, 2.05).mean().backward(retain_graph=True)
    assert empty.grad.shape == (2, 0, 3)


def test_pytorch_tensors_can_be_fed(ws):
    torch = servers.need_module("torch")
    tracked = torch.tensor(X, requires_grad=True).T
    ws.feed("x", tracked)
    assert_equal(ws.tensor(tracked) + ws.function(lambda x: x + ws["x"])(tracked), 3 * X.T)
    assert ws.tensor(tracked.bfloat16()).numpy().tolist() == X.T.tolist()


def test_a_part_of_a_blob_is_fetched(ws):
    ws.feed("x", X)
    assert ws.fetch("x", np.s_[1:, ::-2]).tolist() == [[6, 4]]
    assert ws.fetch("x", 0).tolist() == [1, 2, 3]


def test_python_integers_compare_exactly_with_any_dtype(ws):
    x = np.int64([-1, 2**63 - 1])
    for compare in (ws.function(lambda x: x < 2**63), lambda x: ws.tensor(x) < 2**63):
        assert compare(x).tolist() == [True, True]


def test_assigning_to_a_part_changes_the_tensor_and_its_gradient(ws):
    x, value = ws.tensor(X, requires_grad=True), ws.tensor(9.0, requires_grad=True)
    y = alias = x * 1
    y[0, 1:] = value
    y[y == 4] *= 2
    y **= 2
    assert_equal(alias, [[1, 81, 81], [64, 25, 36]])
    y.sum().backward()
    assert_equal(x.grad, [[2, 0, 0], [32, 10, 12]])
    assert value.grad.item() == 36
    with pytest.raises(ob.AutogradError, match="update a leaf"):
        x[0] = 0
    with ob.no_grad():
        x[0] = 0
        with pytest.raises(ob.AutogradError, match="would cut"):
            y += 1
    assert x[:, 0].tolist() == [0, 4]
    with pytest.raises(ob.TracingError, match=r"ob\.scatter"):
        ws.function(lambda: x.__setitem__(0, 1))()


def test_a_tensor_like_another_does_not_share_its_history(ws):
    start = ob.zeros_like(ws.tensor(X, requires_grad=True)).requires_grad_()
    (start * X).sum().backward()
    assert_equal(start.grad, X)


def test_a_list_of_tensors_keeps_their_gradients(ws):
    x = ws.tensor(2.0, requires_grad=True)
    (x * [x, 3.0]).sum().backward()
    assert x.grad.item() == 7


@pytest.mark.parametrize(
    "name",
    ["sum", "mean", "prod", "max", "min", "any", "all", "var", "std", "argmax", "argmin", "cumsum",
     "cumprod", "argsort", "squeeze", "transpose"],
)  # fmt: skip
def test_numpys_functions_call_the_methods(ws, name):
    function = getattr(np, name)
    assert_equal(ws.function(lambda x: function(x))(X), function(X))


def test_methods_are_numpys(ws):
    def use(x):
        return x.repeat(2, 1), x.diagonal(1), (-x).argsort(0), *x.nonzero(), np.reshape(x, (3, 2))

    for result, expected in zip(use(ws.tensor(X)), use(X), strict=True):
        assert_equal(result.numpy(), expected)


def test_a_function_sees_an_enclosed_tensor_change(ws):
    w = ws.tensor(X)
    total = ws.function(lambda: w.sum())
    assert total() == 21
    w *= 2
    assert total() == 42


def test_a_blob_can_be_given_another_workspaces_tensor(ws, client):
    ws["x"] = client.workspace("other").tensor(X)
    assert_equal(ws.fetch("x"), X)


def test_a_history_goes_through_what_a_function_encloses_and_its_seeded_draws_go_on(ws):
    w = ws.tensor(X, requires_grad=True)

    def noisy(x):
        return x * w * ob.random.uniform(3, seed=1)

    function, traced = ws.function(noisy), ws.function(noisy)
    for _ in range(2):
        w.grad = None
        function(ws.tensor(X)).sum().backward()
        assert_equal(w.grad * w, traced(X))


def test_the_gradient_of_an_angle_is_finite_near_the_origin(ws):
    a = ws.tensor(np.float32([0, 1e-30, 1e30]), requires_grad=True)
    assert_equal(ob.grad(ob.arctan2(a, a.detach()).sum(), a), [0, 5e29, 5e-31])
