"""Attention that a graph spells out runs as the primitive, with the same results and gradients."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import outboard as ob
from support import philox, servers
from support.engine import Engine
from support.onnx_models import normal

torch = servers.need_module("torch")

pytestmark = pytest.mark.filterwarnings("ignore")

Q, K, V, BIAS = normal(2, 4, 9, 6), normal(2, 4, 11, 6), normal(2, 4, 11, 5), normal(4, 9, 11)
SEEN = np.tri(9, 11, -1, bool)  # The first query sees nothing.
LOWEST = float(np.finfo(np.float32).min)


class Torch:
    """PyTorch, with the few of our spellings that it lacks."""

    softmax = staticmethod(lambda x, axis=-1: torch.softmax(x, axis))
    where = staticmethod(lambda chosen, a, b: torch.where(torch.as_tensor(chosen), a, b))

    def __getattr__(self, name):
        return getattr(torch, name)


def repeated(m, x):
    return m.broadcast_to(x[:, :2, None], (2, 2, 2, *x.shape[2:])).reshape(x.shape)


def flat(x):
    return x.reshape(8, *x.shape[2:])


def without_nan(m, x):
    return m.where(m.isnan(x), 0.0, x)


ATTENTION = {
    "scaled after": lambda m, q, k, v, b: m.softmax(q @ k.mT / 3 + b) @ v,
    "scaled before": lambda m, q, k, v, b: m.softmax(b + (q * 0.5) @ (0.7 * k.mT)) @ v,
    "scaled last": lambda m, q, k, v, b: m.softmax(m.where(SEEN, q @ k.mT + b, -1e4) * 0.3) @ v,
    "filled": lambda m, q, k, v, b: m.softmax(m.where(~SEEN, LOWEST, q @ k.mT)) @ v,
    "filled, then biased": lambda m, q, k, v, b: m.softmax(m.where(SEEN, q @ k.mT, -9.0) + b) @ v,
    "swamped": lambda m, q, k, v, b: m.softmax(q @ k.mT + m.where(SEEN, b, LOWEST)) @ v,
    "two biases": lambda m, q, k, v, b: m.softmax(q @ k.mT + b + b[0, 0]) @ v,
    "capped": lambda m, q, k, v, b: m.softmax(m.tanh(q @ k.mT * 0.4 / 2) * 2 + b) @ v,
    "grouped": lambda m, q, k, v, b: m.softmax(q @ repeated(m, k).mT) @ repeated(m, v),
    "only keys repeated": lambda m, q, k, v, b: m.softmax(q @ repeated(m, k).mT) @ v,
    "one head of keys": lambda m, q, k, v, b: m.softmax(q @ k[:, :1].mT) @ v[:, :1],
    "of itself": lambda m, q, k, v, b: m.softmax(q @ q.mT) @ q,
    "matrices": lambda m, q, k, v, b: m.softmax(q[0, 0] @ k[0, 0].mT + b[0]) @ v[0, 0],
    "heads in the batch": lambda m, q, k, v, b: (
        m.softmax(flat((flat(q) @ flat(k).mT).reshape(2, 4, 9, 11) + b)) @ flat(v)
    ),
    "five axes": lambda m, q, k, v, b: (
        m.softmax(q.reshape(2, 2, 2, 9, 6) @ k[:, :2, None].mT + b.reshape(2, 2, 9, 11))
        @ v[:, :2, None]
    ),
    "without NaN": lambda m, q, k, v, b: without_nan(m, m.softmax(q @ k.mT)) @ v,
}
OTHERS = {
    "another axis": lambda m, q, k, v, b: m.softmax(q @ k.mT, 2) @ v,
    "a negative scale": lambda m, q, k, v, b: m.softmax(m.where(SEEN, q @ k.mT, -3.0) * -1.0) @ v,
    "two fills": lambda m, q, k, v, b: (
        m.softmax(m.where(SEEN[::-1].copy(), m.where(SEEN, q @ k.mT, -1.0), -2.0)) @ v
    ),
    "a bias that broadcasts the scores": lambda m, q, k, v, b: (
        m.softmax(q[:, :1] @ k[:, :1].mT + b) @ v
    ),
    "weights that are masked": lambda m, q, k, v, b: m.where(SEEN, m.softmax(q @ k.mT), 0.0) @ v,
}


@pytest.mark.parametrize("name", ATTENTION | OTHERS)
def test_results_and_gradients_are_pytorchs(name):
    formula, engine = (ATTENTION | OTHERS)[name], Engine()

    def step(*inputs):
        y = formula(ob, *inputs)
        return y, ob.grad(ob.sin(y).sum(), inputs)

    results = engine.run(step, Q, K, V, BIAS)
    leaves = [torch.tensor(x, requires_grad=True) for x in (Q, K, V, BIAS)]
    y = formula(Torch(), *leaves)
    expected = [y, *torch.autograd.grad(y.sin().sum(), leaves, materialize_grads=True)]
    for result, reference in zip(results, expected, strict=True):
        assert_allclose(result, reference.detach(), rtol=1e-4, atol=1e-4)
    counts = [engine.primitives.count(name) for name in ("attention", "attention_gradient")]
    assert (counts == [1, 1] and "matmul" not in engine.primitives) == (name in ATTENTION)


@pytest.mark.parametrize("asked", ["raw", "scores", "weights", "scale"])
def test_an_intermediate_keeps_its_gradient(asked):
    def parts(m, q, k, v, scale):
        weights = m.softmax(scores := (raw := q @ k.mT) * scale)
        return m.sin(weights @ v).sum(), locals()[asked]

    def step(q, k, v):
        loss, intermediate = parts(ob, q, k, v, ob.ones(()) / 2)
        return ob.grad(loss, [intermediate, q])

    q, k, v, scale = (torch.tensor(x, requires_grad=True) for x in (Q, K, V, 0.5))
    loss, intermediate = parts(Torch(), q, k, v, scale)
    expected = torch.autograd.grad(loss, [intermediate, q])
    for result, reference in zip(Engine().run(step, Q, K, V), expected, strict=True):
        assert_allclose(result, reference, rtol=1e-4, atol=1e-4)


def test_weights_that_the_loss_also_uses_or_that_are_stopped_are_differentiated_as_written():
    def loss_of(m, stop, q, k, v):
        weights = m.softmax(q @ k.mT)
        return m.sin(weights @ v).sum() + (weights**2).sum() + (stop(weights) @ v).sum()

    results = Engine().run(lambda *x: ob.grad(loss_of(ob, ob.stop_gradient, *x), x), Q, K, V)
    leaves = [torch.tensor(x, requires_grad=True) for x in (Q, K, V)]
    expected = torch.autograd.grad(loss_of(Torch(), torch.detach, *leaves), leaves)
    for result, reference in zip(results, expected, strict=True):
        assert_allclose(result, reference, rtol=1e-4, atol=1e-4)


def test_dropout_keeps_its_bits_and_nan_stays_hidden():
    def attend(q, k, v):
        weights = without_nan(ob, ob.softmax(q @ k.mT))
        return ob.random.dropout(weights, 0.25, seed=philox.SEED) @ v

    q, engine = Q.copy(), Engine()
    q[0, 1, 2, 3] = np.nan
    weights = torch.softmax(torch.tensor(q @ K.mT), -1).nan_to_num().numpy()
    assert_allclose(engine.run(attend, q, K, V)[0], philox.dropout(weights, 0.25)[0] @ V, atol=1e-5)
    assert "matmul" not in engine.primitives


SIZES = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}
FAMILIES = {
    "bert": {"intermediate_size": 8},
    "gpt2": {"bos_token_id": 0, "eos_token_id": 0},
    "llama": {"intermediate_size": 8, "num_key_value_heads": 2},
}


class LastStates(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask, use_cache=False)[0]


@pytest.mark.parametrize(
    ("family", "implementation", "options"),
    [
        ("bert", "eager", {"dynamo": False, "opset_version": 12}),
        ("gpt2", "sdpa", {"dynamo": False}),
        ("llama", "eager", {"dynamo": False}),
        ("llama", "sdpa", {"optimize": False}),
    ],
)
def test_exported_transformers_train_without_holding_their_scores(
    cpu_ws, tmp_path, family, implementation, options
):
    transformers = servers.need_module("transformers")
    servers.need_module("onnxscript")
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    torch.manual_seed(0)
    module = transformers.AutoModel.from_config(config, attn_implementation=implementation)
    module = LastStates(module).eval()
    ids, mask = np.arange(14).reshape(2, 7), (np.arange(7) < [[7], [4]]).astype(np.int64)
    example = torch.tensor(ids), torch.tensor(mask)
    torch.onnx.export(module, example, tmp_path / "m.onnx", verbose=False, **options)
    model = cpu_ws.load_onnx(tmp_path / "m.onnx")
    name = next(name for name, _ in module.named_parameters())  # the embedding, below attention
    (blob,) = (blob for blob in model.parameters if blob.endswith(name))

    @cpu_ws.function
    def step(ids, mask):
        (states,) = model(ids, mask, training=False).values()
        return states, ob.grad(ob.sin(states).sum(), cpu_ws[blob])

    states = module(*example)
    (gradient,) = torch.autograd.grad(states.sin().sum(), module.get_parameter(name))
    results = step(ids, mask)
    assert_allclose(results[0], states.detach(), atol=1e-4)
    assert_allclose(results[1][1:], gradient[1:], rtol=1e-3, atol=1e-3)  # Row 0 is padding.
    operators = {row.operator for row in step.profile(ids, mask).rows()}
    assert operators & {"MatMul", "Softmax"} == {"MatMul"}
