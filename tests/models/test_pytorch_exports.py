"""Modules train as in PyTorch after an export, or say what the export has lost."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose

import outboard as ob
from support import servers
from support.onnx_models import normal

torch = servers.need_module("torch")
servers.need_module("onnxscript")
nn = torch.nn

pytestmark = pytest.mark.filterwarnings("ignore")

X, IDS = normal(4, 3, 5), np.array([[0, 2, 1], [1, 1, 4]])
EXPORTERS = {
    "plain": {"optimize": False},
    "optimized": {},
    "older": {"dynamo": False, "training": torch.onnx.TrainingMode.PRESERVE},
    "older for training": {
        "dynamo": False,
        "training": torch.onnx.TrainingMode.TRAINING,
        "do_constant_folding": False,
    },
    "older for inference": {"dynamo": False},
}


@pytest.fixture
def ws(cpu_ws):
    return cpu_ws


@pytest.fixture
def export(ws, tmp_path):
    torch.manual_seed(0)

    def export(module, x, exporter):
        path, options = tmp_path / "m.onnx", EXPORTERS[exporter]
        torch.onnx.export(module, (torch.tensor(x),), path, verbose=False, **options)
        return ws.load_onnx(path, replace=True)

    return export


def loss_of(outputs):
    return sum(((y - 1) ** 2).mean() for y in outputs)


def assert_trains_alike(ws, model, module, x, **mode):
    optimizer = ob.optim.SGD(ws, model.parameters, lr=0.05)
    theirs = torch.optim.SGD(module.parameters(), lr=0.05)

    @ws.function
    def step(x):
        loss = loss_of(model(x, **mode).values())
        optimizer.minimize(loss)
        return loss

    for _ in range(3):
        theirs.zero_grad()
        (loss := loss_of(module(torch.tensor(x)))).backward()
        theirs.step()
        assert_allclose(step(x), loss.item(), rtol=1e-4)


class Normalized(nn.Module):
    """The layers start equal, so exporters merge them, and one is called twice."""

    def __init__(self):
        super().__init__()
        self.twice, self.bare = nn.BatchNorm1d(3, momentum=0.3), nn.BatchNorm1d(3, affine=False)

    def forward(self, x):
        return (self.bare(self.twice(self.twice(x + 2).exp()).sin()) * x,)


@pytest.mark.parametrize("exporter", ["plain", "optimized", "older", "older for inference"])
def test_batch_norm_trains_and_then_infers(ws, export, exporter):
    module = Normalized()
    model = export(module, X, exporter)
    assert len(model.parameters) == 2
    assert_trains_alike(ws, model, module, X, training=True)
    assert_infers_alike(model, module, X)
    assert_allclose(ws.fetch("m/twice.running_var"), module.twice.running_var, rtol=1e-4)


def assert_infers_alike(model, module, x):
    (expected,) = module.eval()(torch.tensor(x))
    assert_allclose(*model(x, training=False).values(), expected.detach(), rtol=1e-3, atol=1e-4)


class Formula(nn.Module):
    """Computes `formula(self, x)` with the given layers and parameters."""

    def __init__(self, formula, **parts):
        super().__init__()
        self.formula = formula
        for name, part in parts.items():
            setattr(self, name, part if isinstance(part, nn.Module) else nn.Parameter(part))

    def forward(self, x):
        return (self.formula(self, x),)


@pytest.mark.parametrize("exporter", ["plain", "optimized", "older"])
def test_a_batch_norm_that_was_frozen_stays_frozen(ws, export, exporter):
    module = Formula(
        lambda m, x: m.live(m.frozen(3 * x + 1).sin()) * x,
        frozen=nn.BatchNorm1d(3).eval(),
        live=nn.BatchNorm1d(3),
    )
    model = export(copy.deepcopy(module), X, exporter)
    ws.feed("m/live.running_mean", module.live.running_mean.numpy())  # Tracing may have moved it.
    ws.feed("m/live.running_var", module.live.running_var.numpy())
    assert_trains_alike(ws, model, module, X, training=True)
    assert_infers_alike(model, module, X)


@pytest.mark.parametrize("exporter", ["plain", "optimized", "older"])
def test_dropout_shows_that_a_batch_norm_was_frozen(export, exporter):
    model = export(nn.Sequential(nn.BatchNorm1d(3).eval(), nn.Dropout(0.5)), X, exporter)
    (y,) = model(X + 9, training=True).values()
    assert_allclose(y[y != 0], 2 * (X + 9)[y != 0], rtol=1e-4)


def instance_norm():
    norm = nn.InstanceNorm1d(3, momentum=0.3, affine=True, track_running_stats=True)
    return Formula(lambda m, x: m.norm(x + 2) * x, norm=norm)


@pytest.mark.parametrize("exporter", ["older for training", "older for inference"])
def test_an_instance_norm_tracks_its_statistics(ws, export, exporter):
    module = instance_norm()
    model = export(module, X, exporter)
    assert_trains_alike(ws, model, module, X, training=True)
    assert_infers_alike(model, module, X)
    assert_allclose(ws.fetch("m/norm.running_var"), module.norm.running_var, rtol=1e-4)


def test_layers_that_meet_inputs_of_two_ranks_stay_whole(ws, export, tmp_path):
    """The exporter transposes a weight for one rank only, and merges all that are equal."""

    def formula(m, x):
        for layer in m.layers:
            x = (layer(layer(x).tanh() + x) + layer(x[0])).sin() + x
        return x

    first, bare, symmetric = nn.Linear(5, 5), nn.Linear(5, 5, bias=False), nn.Linear(5, 5)
    nn.init.eye_(symmetric.weight)
    layers = [first, copy.deepcopy(first), bare, copy.deepcopy(bare), symmetric]
    module = Formula(formula, layers=nn.ModuleList(layers))
    model = export(module, X, "optimized")
    assert set(model.parameters) == {f"m/{name}" for name, _ in module.named_parameters()}
    assert_trains_alike(ws, model, module, X, training=True)
    model.export(path := tmp_path / "tuned.onnx")
    assert_trains_alike(ws, ws.load_onnx(path), module, X, training=True)


def test_biases_of_zeros_are_trained_and_an_unused_layer_is_no_loss(ws, export):
    module = Formula(
        lambda m, x: m.linear(m.up(m.down(x).tanh()).flatten(1)),
        down=nn.Conv1d(3, 4, 2),
        up=nn.ConvTranspose1d(4, 6, 1, groups=2),
        linear=nn.Linear(24, 2),
        unused=nn.Linear(1, 1),
    )
    for layer in module.children():
        nn.init.zeros_(layer.bias)
    assert_trains_alike(ws, export(module, X, "optimized"), module, X, training=True)


def scalars():
    return Formula(
        lambda m, x: (x + m.rezero * m.linear(x) * m.gate + m.offset) / m.temperature * 0.5,
        linear=nn.Linear(5, 5),
        rezero=torch.zeros(1),
        gate=torch.tensor(1.0),
        offset=torch.tensor(0.0),
        temperature=torch.tensor(2.0),
    )


@pytest.mark.parametrize("exporter", ["plain", "older for training"])
def test_scalars_are_learned_in_a_module_with_nothing_to_switch(ws, export, exporter):
    module = scalars()
    model = export(module, X, exporter)
    assert len(model.parameters) == 6
    assert_trains_alike(ws, model, module, X, training=True)


class Detaching(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 4, padding_idx=2, scale_grad_by_freq=True)
        self.linear = nn.Linear(4, 4)

    def forward(self, ids):
        h = self.table(ids) + 0.3
        h = h + (h.round() - h).detach()
        h = self.linear(h.sin().detach()) + h * h.detach()
        return h * self.linear.bias.detach(), h.cos().detach()


@pytest.mark.parametrize("exporter", ["plain", "optimized"])
def test_detach_and_the_options_of_an_embedding_are_honoured(ws, export, exporter):
    module = Detaching()
    model = export(module, IDS, exporter)
    assert len(model.parameters) == 3
    assert_trains_alike(ws, model, module, IDS)


class Tied(nn.Module):
    """A head that is tied to the table, a layer that is called twice, and a mere copy of that."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(5, 4), nn.Linear(4, 5, bias=False)
        self.head.weight = self.table.weight
        self.twice = nn.Linear(4, 4)
        self.clone = copy.deepcopy(self.twice)

    def forward(self, ids):
        return (self.head(self.clone(self.twice(self.twice(self.table(ids)).tanh()))),)


@pytest.mark.parametrize("exporter", ["optimized", "older for inference"])
def test_tied_weights_stay_tied_in_training_and_in_an_export(ws, export, tmp_path, exporter):
    module = Tied()
    model = export(module, IDS, exporter)
    assert len(model.parameters) == len(list(module.parameters()))
    assert_trains_alike(ws, model, module, IDS)
    model.export(path := tmp_path / "tuned.onnx")
    session = servers.need_module("onnxruntime").InferenceSession(path)
    (y,) = session.run(None, {session.get_inputs()[0].name: IDS})
    assert_allclose(y, module(torch.tensor(IDS))[0].detach(), atol=1e-5)
    assert len(ws.load_onnx(path).parameters) == len(model.parameters)


@pytest.mark.parametrize("exporter", ["optimized", "older"])
def test_dropout_is_switched(export, exporter):
    model = export(nn.Dropout(0.5), x := np.ones(200, np.float32), exporter)
    for training, expected in [(None, {0, 2}), (True, {0, 2}), (False, {1})]:
        (y,) = model(x, training=training).values()
        assert set(y.tolist()) == expected


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(()))

    def forward(self, x):
        self.total += x.sum()
        return x * self.total


class Attending(nn.Module):
    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(*[x[None]] * 3, dropout_p=0.1)


def convolution():
    return nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3))


def dropping():
    return nn.Sequential(nn.Dropout(), nn.Tanh()).eval()


def token():
    return Formula(lambda m, x: x + m.token.expand(4, -1, -1), token=torch.randn(1, 1, 5))


def adapters():
    return Formula(
        lambda m, x: (x @ m.a.T + x).sin() @ m.b.T, a=torch.zeros(5, 5), b=torch.zeros(5, 5)
    )


@pytest.mark.parametrize(
    ("make", "exporter", "training", "message"),
    [
        (convolution, "optimized", True, "folded the batch norm in '1'"),
        (convolution, "older for inference", True, "folded a batch norm"),
        (dropping, "plain", True, "removed the dropout in '0'"),
        (dropping, "optimized", True, "such as dropout"),
        (dropping, "older for inference", True, "removed the layer '0'"),
        (scalars, "older for inference", True, "simplified for inference"),
        (scalars, "optimized", True, "lacks the parameter.* 'gate', 'offset'"),
        (token, "optimized", True, "computed 'expand' from 'token'"),
        (adapters, "optimized", True, "lacks the parameter.* 'b'"),
        (instance_norm, "plain", True, "instance norm in 'norm'.*dynamo=False"),
        (instance_norm, "plain", False, "instance norm in 'norm'.*dynamo=False"),
        (Attending, "optimized", True, "dropout of the attention"),
        (Counting, "plain", True, "updates 'total'"),
        (nn.Dropout1d, "plain", False, "no switch"),
    ],
)
def test_a_mode_that_the_export_has_lost_is_refused(export, make, exporter, training, message):
    model = export(make(), X, exporter)
    with pytest.raises(ob.InvalidArgumentError, match=f"training={training}: .*{message}"):
        model(X, training=training)
    model(X)
