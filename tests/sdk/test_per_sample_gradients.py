import numpy as np
import pytest

import outboard as ob
from support import onnx_models, servers

RANDOM = np.random.default_rng(0)
IDS, LABELS = RANDOM.integers(0, 6, (5, 4)), RANDOM.integers(0, 3, 5)


class Network(ob.nn.Module):
    def __init__(self, ws):
        self.embed = ob.nn.Embedding(ws, "embed", 6, 4)
        self.conv = ob.nn.Conv(ws, "conv", 4, 4, (3,), padding=1)
        self.norm = ob.nn.LayerNorm(ws, "norm", 4)
        self.head = ob.nn.Linear(ws, "head", 4, 3)

    def __call__(self, ids):
        h = self.norm(self.conv(self.embed(ids).mT).mT)[:, None]
        return self.head(ob.attention(h, h, h, causal=True).mean((1, 2)))


def gradients_in_torch(weights):
    torch = servers.need_module("torch")
    f = torch.nn.functional

    def loss(p, ids, label):
        h = f.conv1d(p["embed.weight"][ids].T, p["conv.weight"], p["conv.bias"], padding=1).T
        h = f.layer_norm(h, (4,), p["norm.weight"], p["norm.bias"])
        scores = (h @ h.T / 2).masked_fill(torch.ones(4, 4).triu(1) > 0, -torch.inf)
        logits = f.linear((scores.softmax(1) @ h).mean(0), p["head.weight"], p["head.bias"])
        return f.cross_entropy(logits, label)

    p = {name: torch.tensor(x) for name, x in weights.items()}
    each = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))
    return {name: g.numpy() for name, g in each(p, *map(torch.tensor, (IDS, LABELS))).items()}


@pytest.mark.parametrize("is_traced", [True, False])
def test_a_step_that_clips_each_sample_equals_that_of_pytorch(ws, is_traced):
    network = Network(ws)
    optimizer = ob.optim.SGD(ws, network.parameters, lr=1.0)
    before = {name: ws.fetch(name) for name in network.parameters}
    expected = gradients_in_torch(before)
    norms = np.sqrt(sum((g.reshape(5, -1) ** 2).sum(1) for g in expected.values()))
    limit = float(np.median(norms))

    def clipped(ids, label):
        gradients = optimizer.gradients(ob.cross_entropy(network(ids[None]), label[None]))
        return gradients, ob.optim.clip_by_norm(gradients, limit)

    def step(ids, labels):
        each, limited = ob.vmap(clipped)(ids, labels)
        optimizer.apply({name: g.mean(0) for name, g in limited.items()})
        return each

    each = ws.function(step)(IDS, LABELS) if is_traced else step(ws.tensor(IDS), LABELS)
    for name, g in expected.items():
        np.testing.assert_allclose(each[name] if is_traced else each[name].numpy(), g, atol=2e-5)
        change = np.tensordot(np.minimum(1, limit / norms), g, 1) / 5
        np.testing.assert_allclose(ws.fetch(name), before[name] - change, atol=2e-5)


def test_an_onnx_model_has_them_for_batches_of_any_size(ws, tmp_path):
    model = ws.load_onnx(onnx_models.save(onnx_models.dense(), tmp_path / "dense.onnx"))
    traces = []

    @ws.function
    def each(xs):
        traces.append(None)
        weights = [ws[name] for name in sorted(model.parameters)]
        return ob.vmap(lambda x: ob.grad(model(x[None])["y"].sum(), weights))(xs)

    for size in range(2, 7):
        xs = onnx_models.normal(size, 64, seed=9)
        slopes = 1 - onnx_models.dense_output(xs) ** 2
        of_b, of_w = each(xs)
        np.testing.assert_allclose(of_b, slopes, atol=1e-5)
        np.testing.assert_allclose(of_w, xs[:, :, None] * slopes[:, None], atol=1e-5)
    assert len(traces) <= 2


def test_a_parameter_that_no_sample_uses_is_left_alone(ws):
    used, unused = (ob.nn.Linear(ws, name, 2, 1) for name in ("used", "unused"))
    optimizer = ob.optim.SGD(ws, used.parameters + unused.parameters, lr=0.1, weight_decay=1.0)
    before = ws.fetch("unused.weight")

    @ws.function
    def step(xs):
        each = ob.vmap(lambda x: optimizer.gradients(used(x).sum()))(xs)
        optimizer.apply({name: g.mean(0) for name, g in each.items()})

    step(np.ones((3, 2), np.float32))
    np.testing.assert_array_equal(ws.fetch("unused.weight"), before)


def test_an_eager_gradient_passes_through_what_was_computed_before_the_map(ws):
    x = ws.tensor(np.arange(3.0)).requires_grad_()
    h = 2 * x
    y = h**3
    rows = ob.vmap(lambda seed: ob.grad(y, x, seed))(ws.tensor(np.eye(3)))
    np.testing.assert_allclose(rows.numpy(), np.diag([0, 24, 96]))
    np.testing.assert_allclose(ob.grad(rows.sum(), h).numpy(), [0, 24, 48])


def test_another_eager_read_of_a_parameter_is_refused_as_a_source(ws):
    layer, xs = ob.nn.Linear(ws, "layer", 2, 1), ws.tensor(np.ones((3, 2), np.float32))
    bias = layer.bias

    def gradient(x):
        return ob.grad(layer(x).sum(), bias)

    for function in (gradient, ob.vmap(gradient)):
        with pytest.raises(ob.AutogradError, match=r"each eager read of 'layer\.bias'"):
            function(xs)
    each = ob.vmap(lambda x: ob.grad((x * bias).sum(), bias))(xs)
    assert each.tolist() == [[2]] * 3
