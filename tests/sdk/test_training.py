"""`ob.nn` and `ob.optim`."""

import re
import runpy

import numpy as np
import pytest

import outboard as ob
from outboard import nn, optim
from support import servers

X = np.random.default_rng(0).normal(size=(6, 2, 5, 5)).astype(np.float32)
LABELS = np.array([0, 1, 2, 0, 1, 2])
EXAMPLE = servers.ROOT / "examples/language_model.py"


class Net(nn.Module):
    def __init__(self, ws):
        self.layers = [nn.Conv(ws, "0", 2, 4, 3, bias=False), nn.BatchNorm(ws, "1", 4)]
        self.head = nn.Linear(ws, "4", 36, 3)

    def __call__(self, x, training=True):
        conv, norm = self.layers
        return self.head(ob.tanh(norm(conv(x), training=training)).reshape(len(x), -1))


def training(ws, make_optimizer):
    net = Net(ws)
    optimizer = make_optimizer(ws, net.parameters)

    def step(x):
        loss = ob.cross_entropy(net(x), LABELS)
        optimizer.minimize(loss)
        return loss

    return net, optimizer, step


@pytest.mark.parametrize("mode", ["graph", "eager"])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("SGD", {"lr": 0.1}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}),
        ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True}),
        ("Adam", {"lr": 0.01, "weight_decay": 0.1, "betas": (0.8, 0.9)}),
        ("AdamW", {"lr": 0.01}),
    ],
)
def test_layers_and_optimizers_match_pytorch(ws, mode, kind, settings):
    torch = servers.need_module("torch")
    layers = torch.nn
    theirs = layers.Sequential(
        layers.Conv2d(2, 4, 3, bias=False),
        layers.BatchNorm2d(4),
        layers.Tanh(),
        layers.Flatten(),
        layers.Linear(36, 3),
    )
    ws.seed(0)
    net, _, step = training(ws, lambda *given: getattr(optim, kind)(*given, **settings))
    names = [name for name in theirs.state_dict() if name in ws]
    theirs.load_state_dict({name: torch.tensor(ws.fetch(name)) for name in names}, strict=False)
    optimizer = getattr(torch.optim, kind)(theirs.parameters(), **settings)
    step = ws.function(step) if mode == "graph" else step
    for _ in range(4):
        optimizer.zero_grad()
        loss = layers.functional.cross_entropy(theirs(torch.tensor(X)), torch.tensor(LABELS))
        loss.backward()
        optimizer.step()
        assert float(step(X)) == pytest.approx(loss.item(), rel=1e-4)
    assert len(names) == 7
    for name in names:
        np.testing.assert_allclose(ws.fetch(name), theirs.state_dict()[name], atol=1e-5)
    np.testing.assert_allclose(
        net(X, training=False), theirs.eval()(torch.tensor(X)).detach(), atol=1e-5
    )


def test_a_second_run_resumes_where_the_first_stopped(ws, client):
    def run(workspace, steps):
        workspace.seed(0)
        _, optimizer, step = training(
            workspace, lambda *given: optim.Adam(*given, schedule=optim.cosine_decay(6))
        )
        return (
            optimizer.resumed,
            list(workspace.function(step).map([(X,)] * steps)),
            optimizer.steps,
        )

    first, second = run(ws, 3), run(ws, 3)
    unbroken = run(client.workspace(f"{ws.name} unbroken"), 6)
    assert (first[0], second[0], second[2]) == (False, True, 6)
    np.testing.assert_allclose(first[1] + second[1], unbroken[1], rtol=1e-6)


def test_existing_state_is_never_replaced(ws):
    layer = nn.Linear(ws, "fc", 3, 2)
    optim.Adam(ws, layer.parameters[:1])
    weight = ws.fetch("fc.weight")
    assert 0 < np.abs(weight).max() <= 3**-0.5
    for wrong, error, message in [
        (lambda: nn.Linear(ws, "fc", 4, 2), ob.ShapeError, r"the workspace's has \[2, 3\]"),
        (
            lambda: (ws.delete("fc.weight/adam.mean"), optim.Adam(ws, layer.parameters)),
            ob.InvalidArgumentError,
            "but not 'fc.weight/adam.mean'",
        ),
        (lambda: optim.Adam(ws, ["fc.wieght"]), ob.BlobNotFoundError, "did you mean"),
        (lambda: optim.SGD(ws, ["fc.weight"], -1), ob.InvalidArgumentError, "lr must be"),
        (ws.function(lambda: nn.Linear(ws, "new", 1, 1)), ob.TracingError, "outside the function"),
        (
            lambda: (ws.delete("fc.bias"), nn.Linear(ws, "fc", 3, 2)),
            ob.InvalidArgumentError,
            "but not",
        ),
    ]:
        with pytest.raises(error, match=message):
            wrong()
    np.testing.assert_array_equal(ws.fetch("fc.weight"), weight)


def test_a_changing_learning_rate_is_traced_once(ws):
    ws.feed("w", np.zeros((), np.float16))
    optimizer, traces = optim.SGD(ws, ["w"], lr=1.0), []
    step = ws.function(lambda lr=None: traces.append(1) or optimizer.minimize(-ws["w"], lr))
    for optimizer.lr in (1, 2, 4):
        step()
    for lr in (8.0, 16.0):
        step(lr)
    assert (ws.fetch("w"), ws.fetch("w").dtype, optimizer.lr, len(traces)) == (31, np.float16, 4, 2)


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        (optim.linear_decay(4, 0.2), [1, 0.8, 0.6, 0.4, 0.2, 0.2]),
        (optim.cosine_decay(3), [1, 0.75, 0.25, 0, 0, 0]),
        (optim.step_decay(2, 0.5), [1, 1, 0.5, 0.5, 0.25, 0.25]),
        (optim.with_warmup(2, optim.linear_decay(2)), [0.5, 1, 1, 0.5, 0, 0]),
    ],
)
def test_schedules(ws, schedule, factors):
    np.testing.assert_allclose(ws.function(schedule)(np.arange(6.0)), factors, atol=1e-12)


def test_clipping(ws):
    gradients = {"a": np.float32([3e30]), "b": [np.float32([[0], [-4e30]])]}
    by_norm = ws.function(optim.clip_by_norm)
    clipped = by_norm(gradients, 10.0)
    np.testing.assert_allclose([clipped["a"][0], clipped["b"][0][1, 0]], [6, -8], rtol=1e-6)
    assert by_norm(np.zeros(2), 1.0).tolist() == [0, 0]
    assert ws.function(optim.clip_by_value)(gradients, 2.0)["b"][0].tolist() == [[0], [-2]]


def test_dropout_acts_only_in_training(ws):
    dropout, ones = nn.Dropout(0.75), ws.tensor(np.ones(500, np.float32))
    assert set(dropout(ones, training=True).tolist()) == {0, 4}
    assert set(dropout(ones, training=False).tolist()) == {1}


def test_ten_steps_of_the_transformer_match_pytorch(ws):
    torch = servers.need_module("torch")
    f, example = torch.nn.functional, runpy.run_path(EXAMPLE)
    ws.seed(0)
    model = example["LanguageModel"](ws)
    step = example["training_step"](ws, model)
    w = {name: torch.tensor(ws.fetch(name), requires_grad=True) for name in model.parameters}

    def linear(name, x):
        return f.linear(x, w[f"{name}.weight"], w[f"{name}.bias"])

    def norm(name, x):
        return f.layer_norm(x, [64], w[f"{name}.weight"], w[f"{name}.bias"])

    def loss_of(passages):
        x = w["tokens.weight"][passages[:, :-1]] + w["positions.weight"]
        for block in ("block0", "block1"):
            normed = norm(f"{block}.norm1", x)
            parts = (
                linear(f"{block}.attention.{part}", normed) for part in ("query", "key", "value")
            )
            heads = (part.unflatten(-1, (4, 16)).transpose(1, 2) for part in parts)
            attended = f.scaled_dot_product_attention(*heads, is_causal=True)
            x = x + linear(f"{block}.attention.output", attended.transpose(1, 2).flatten(2))
            x = x + linear(
                f"{block}.down", f.gelu(linear(f"{block}.up", norm(f"{block}.norm2", x)))
            )
        return f.cross_entropy((norm("norm", x) @ w["tokens.weight"].T).mT, passages[:, 1:])

    optimizer = torch.optim.AdamW(w.values(), 3e-3)
    warmup = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda taken: min(1, (taken + 1) / 5))
    for passages in np.random.default_rng(0).integers(97, 105, (10, 2, 33)):
        optimizer.zero_grad()
        loss = loss_of(torch.tensor(passages))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(w.values(), 1.0)
        optimizer.step()
        warmup.step()
        assert step(passages) == pytest.approx(loss.item(), abs=1e-4)


def test_the_language_model_learns_a_file_and_resumes(server, device, ws, tmp_path):
    if device == "emulated":
        pytest.skip("too slow on the stand-in for a GPU")
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog. " * 20)
    arguments = EXAMPLE.read_text(), tmp_path / "text", "--workspace", ws.name, "--steps"
    runs = [servers.run_python(*arguments, steps, env=server.environment) for steps in ("60", "1")]
    (start, end), (resumed, _) = (
        map(float, re.search(r"([\d.]+) at first, ([\d.]+)", run).groups()) for run in runs
    )
    assert start > 4
    assert max(end, resumed) < 0.5
    assert "lazy dog" in runs[1]


def test_a_loss_from_before_the_last_step_is_refused(ws):
    ws.feed("w", np.float32([1, 2]))
    optimizer = ob.optim.SGD(ws, ["w"], lr=0.25)

    @ws.function
    def twice(recomputes):
        loss = (ws["w"] ** 2).sum()
        optimizer.minimize(loss)
        optimizer.minimize((ws["w"] ** 2).sum() if recomputes else loss)

    with pytest.raises(ob.AutogradError, match="'w' may have been assigned since"):
        twice(False)
    twice(True)
    assert ws.fetch("w").tolist() == [0.25, 0.5]


def test_a_gradient_cannot_change_its_parameters_shape(ws):
    ws.feed("w", np.float32([1, 2]))
    with pytest.raises(ob.ShapeError):
        ob.optim.SGD(ws, ["w"], lr=1).apply({"w": np.ones((2, 1), np.float32)})


def test_a_loss_made_under_no_grad_is_refused(ws):
    @ws.function
    def slope(x):
        with ob.no_grad():
            loss = x.sum()
        return ob.grad(loss, x)

    with pytest.raises(ob.AutogradError, match="no_grad"):
        slope(np.float32([1]))


def test_a_numpy_integer_is_a_square_window(ws):
    assert ob.nn.Conv(ws, "conv", 1, 2, np.int64(3)).weight.shape == (2, 1, 3, 3)


def test_a_traced_function_follows_the_rate_of_a_dropout_layer(ws):
    dropout = nn.Dropout(1.0)
    function = ws.function(lambda x: dropout(x, training=True))
    assert function(np.ones(2, np.float32)).tolist() == [0, 0]
    dropout.rate = 0.0
    assert function(np.ones(2, np.float32)).tolist() == [1, 1]


def test_an_eager_loss_may_not_use_a_parameter_through_a_function(ws):
    body, head = ob.nn.Linear(ws, "body", 2, 2), ob.nn.Linear(ws, "head", 2, 1)
    both = optim.SGD(ws, [*body.parameters, *head.parameters], lr=0.1)
    features, x = ws.function(lambda x: body(x)), ws.tensor(np.ones((1, 2), np.float32))
    with pytest.raises(ob.AutogradError, match=r"uses 'body\.bias' through a ws\.function"):
        both.minimize(head(ws.function(ob.tanh)(features(x) + 1)).sum())
    with ob.no_grad():
        frozen = features(x)
    for hidden in (frozen, features(x).detach()):
        assert [*both.gradients(head(hidden).sum())] == head.parameters
    assert optim.SGD(ws, head.parameters, lr=0.1, name="head").gradients(head(features(x)).sum())
