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


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_batch_norm_trains_and_then_infers(ws, export, exporter):
    module = Normalized()
    model = export(module, X, exporter)
    assert len(model.parameters) == 2
    assert_trains_alike(ws, model, module, X, training=True)
    (expected,) = module.eval()(torch.tensor(X))
    assert_allclose(*model(X, training=False).values(), expected.detach(), rtol=1e-3, atol=1e-4)
    assert_allclose(ws.fetch("m/twice.running_var"), module.twice.running_var, rtol=1e-4)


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


@pytest.mark.parametrize(
    ("make", "exporter", "training", "message"),
    [
        (convolution, "optimized", True, "folded the batch norm in '1'"),
        (convolution, "older for inference", True, "folded a batch norm"),
        (dropping, "plain", True, "removed the dropout in '0'"),
        (dropping, "optimized", True, "such as dropout"),
        (dropping, "older for inference", True, "no dropout or batch norm"),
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
