"""An update in place reaches what it is meant for, or raises. It is never silently lost."""

import runpy
import types

import numpy as np
import pytest

import outboard as ob

X = np.float32([[1, 2, 3], [4, 5, 6]])

# A function's body runs eagerly if an argument requires a gradient.
traced_and_eager = pytest.mark.parametrize("requires_grad", [False, True])

LOST = [
    "x[0][1] = 9",
    "x[0][1] += 9",
    "x[0][:] = 9",
    "x.T[0] = 9",
    "x.reshape(-1)[0] = 9",
    "x[x > 2][0] = 9",
    "x.detach()[0] = 9",
    "np.ravel(x)[0] = 9",
    "x.numpy()[0] = 9",
    "np.asarray(x)[0] += 9",
    "row = x[0]; row[1] = 9",
    "part = x.T[1:]; part *= 9",
    "for row in x: row += 9",
    "left, right = ob.split(x, 2); left -= 9",
    "np.add(x[0], 9, out=x[0])",
    "np.add.at(x[0], 1, 9)",
    "x.numpy()[0][1] = 9",
    "x.numpy()[0, 1:][0] += 9",
    "x.numpy().T[:1] = 9",
    "x.numpy().reshape(-1)[0 if x.ndim else 1] = 9",
    "x.numpy().fill(9)",
    "x.tolist()[0][1] = 9",
    "ws.fetch('w')[0] = 9",
    "w = ws['w']; w[0] = 9",
    "w = ws['w']; w -= 9; w.sum()",
    "w = ws['w'].detach(); w *= 9",
    "w = ws['w'][0]; w[0] = 9",
    "with ob.no_grad(): p = ws.parameter('w'); p -= 9",
    "ws['w'].T[0] = 9",
    "ws['w'].detach()[0] = 9",
    "w = ws['w']; ws['w'] = w; w[0] = 9",
    "ws['w'][0][1] = 9",
    "np.copyto(ws['w'], 9)",
    "np.exp(x[0], out=ws['w'][0])",
]


@pytest.mark.parametrize("statement", LOST)
def test_an_update_that_would_be_lost_raises(ws, tmp_path, statement):
    script = tmp_path / "script.py"
    script.write_text(f"def update(x, ws):\n    {statement}\n")
    update = runpy.run_path(script, {"np": np, "ob": ob})["update"]
    ws.feed("w", X)
    x = ws.tensor(X)
    for attempt in (lambda x: update(x, ws), ws.function(lambda x: update(x, ws))):
        with pytest.raises(ob.InvalidArgumentError, match=r"at script\.py:2: "):
            attempt(x)
    assert x.tolist() == ws.fetch("w").tolist() == X.tolist()


def test_updates_that_reach_their_tensor_are_numpys(ws):
    def update(x):
        holder = types.SimpleNamespace(x=x, all=[x])
        x[0] += 1
        x[:, 1:] *= 2
        holder.x[1, 0] = 7
        holder.all[0][1, 1] -= 1
        holder.x.__setitem__((0, 0), 3)
        element, row, flat, alone = x[0, 0], x[0].copy(), x.flatten(), (x + 1).reshape(-1)
        element += 1
        row[0] = 9
        flat += 1
        alone[0] = 0
        return x, element, row, flat, alone

    for result, expected in zip(update(ws.tensor(X)), update(X.copy()), strict=True):
        assert result.tolist() == expected.tolist()


def test_a_blobs_value_may_be_changed_if_it_is_stored_again(ws):
    def change(name):
        w = ws[name]
        w[0] = 0
        w -= 1
        ws[f"{name}"] = w

    def keep_elsewhere(log):
        w = ws["w"]
        w -= 1
        log["w"] = w

    ws.feed("w", X)
    change("w")
    np.testing.assert_array_equal(ws.fetch("w"), [[-1, -1, -1], X[1] - 1])
    with pytest.raises(ob.InvalidArgumentError, match="only a copy of the blob 'w'"):
        keep_elsewhere({})


def test_a_blob_is_updated_by_storing_a_value(ws):
    def increment():
        ws["w"] += 1

    ws.feed("w", X)
    increment()
    ws.function(increment)()
    w = ws["w"].copy()
    w[0] = 0
    assert ws.fetch("w").tolist() == (X + 2).tolist()
    ws["w"] = w
    assert ws.fetch("w").tolist() == [[0, 0, 0], [6, 7, 8]]


@traced_and_eager
def test_a_function_refuses_an_update_whose_result_it_drops(ws, requires_grad):
    def descend(parameters):
        for parameter in parameters:
            parameter -= 1

    ws.feed("w", X)
    enclosed = ws.tensor(X)
    bodies = {
        "only a copy of the blob 'w'": lambda x: descend([ws["w"]]),
        "nothing uses this one": lambda x: descend([enclosed]),
        "nothing uses": lambda x: descend([x]),
        "nothing": lambda x: descend([(x + 1)[0]]),
    }
    for message, body in bodies.items():
        with pytest.raises(ob.TracingError, match=rf"test_updates\.py:\d+: .*{message}"):
            ws.function(body)(ws.tensor(X, requires_grad=requires_grad) * 1)


@traced_and_eager
def test_an_update_in_a_function_makes_a_new_tensor(ws, requires_grad):
    @ws.function
    def update(x, array):
        flat, w = x.reshape(-1), ws["w"]
        flat += 1
        x *= 2
        array += x
        w -= x
        ws["w"] = w
        ws["w"] += 1
        return flat.sum() + array.sum()

    ws.feed("w", X)
    leaf, array = ws.tensor(X, requires_grad=requires_grad), X.copy()
    for x in (leaf, leaf * 1):
        total = update(x, array)
        assert total.item() == (X + 1).sum() + (3 * X).sum()
        assert x.tolist() == array.tolist() == X.tolist()
    assert ws.fetch("w").tolist() == (2 - 3 * X).tolist()
    if requires_grad:
        assert (ob.grad(total, leaf).numpy() == 3).all()


def test_a_function_may_take_a_step_on_a_leaf(ws):
    @ws.function
    def step(p):
        (p * p).sum().backward()
        with ob.no_grad():
            p -= 0.25 * p.grad

    step(p := ws.tensor(X, requires_grad=True))
    assert p.tolist() == (X / 2).tolist()


@traced_and_eager
@pytest.mark.parametrize("trips", [1, 2])
def test_a_loop_may_end_with_an_update_of_a_scalar(ws, requires_grad, trips):
    def roll(x, time):
        total, element = 0, x[0, 0]
        for _ in range(trips):
            total = total + time * element
            time += 0.5
            element += 1
        return total

    x = ws.tensor(X, requires_grad=requires_grad)
    for time in (1.0, np.float32(1), np.ones((), np.float32), ws.tensor(1.0)):
        assert ws.function(roll)(x, time).item() == roll(X, 1.0)
        assert float(time) == 1


def test_a_fetched_array_may_be_kept_and_changed(ws):
    index, target = ws.tensor([0, 1]), np.zeros(3, int)
    target[index.numpy()] = 1
    target[index.numpy()[1]] += 1
    target[index.numpy()[1] :] += 1
    target[:2] += index.numpy()
    target[1:] = index.numpy() + target[1:]
    (kept := index.numpy())[0] = 7
    assert (target.tolist(), kept.tolist(), index.tolist()) == ([1, 4, 2], [7, 1], [0, 1])


def test_a_function_may_use_the_result_of_an_update(ws):
    @ws.function
    def double_and_add(x, time):
        def body(total):
            row = x[0]
            row += total
            return row

        time += 1
        x *= 2
        return ob.while_loop(lambda total: total[0] < 5, body, ob.zeros(3))

    assert double_and_add(X, 0.0).tolist() == [6, 12, 18]


@traced_and_eager
def test_results_are_not_shared_with_arguments_or_other_calls(ws, requires_grad):
    x, enclosed = ws.tensor(X, requires_grad=requires_grad), ws.tensor(X)
    function = ws.function(lambda x: (x, x, enclosed))
    for _ in range(2):
        for result in function(x):
            assert result.tolist() == X.tolist()
            result *= 2
    fetched = x.numpy()
    fetched[0] = 0
    assert x.tolist() == enclosed.tolist() == X.tolist()
