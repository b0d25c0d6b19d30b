"""Whole networks: losses and every gradient agree with PyTorch's."""

import numpy as np
import pytest

import outboard as ob
from support.servers import need_module


@pytest.fixture
def torch():
    return need_module("torch")


def assert_agrees(ws, torch, ours, theirs, shapes, *inputs):
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
    leaves = {name: torch.tensor(value, requires_grad=True) for name, value in weights.items()}
    expected = theirs(leaves, *map(torch.tensor, inputs))
    expected.backward()

    @ws.function
    def step(weights, *inputs):
        loss = ours(weights, *inputs)
        return loss, ob.grad(loss, weights)

    for _ in range(3):  # on a GPU: launched one by one, captured, and replayed
        loss, gradients = step(weights, *inputs)
        assert loss == pytest.approx(expected.item(), rel=1e-5)
        for name, leaf in leaves.items():
            np.testing.assert_allclose(gradients[name], leaf.grad, rtol=1e-4, atol=1e-5)


def test_convolutional_net(ws, torch):
    f = torch.nn.functional

    def ours(w, x, labels):
        x = ob.max_pool(x + w["shift"], 3, 1, padding=1)
        x = ob.conv(x, w["conv"], stride=2, padding=1, groups=2)
        x = ob.batch_norm(x, w["scale"], w["bias"], ob.zeros(4), ob.ones(4), training=True)[0]
        x = ob.avg_pool(ob.relu(x), 3, 2, padding=1, ceil_mode=True)
        return ob.cross_entropy(x.reshape(len(x), -1) @ w["dense"], labels)

    def theirs(w, x, labels):
        x = f.max_pool2d(x + w["shift"], 3, 1, padding=1)
        x = f.conv2d(x, w["conv"], stride=2, padding=1, groups=2)
        x = f.batch_norm(x, None, None, w["scale"], w["bias"], training=True)
        x = f.avg_pool2d(x.relu(), 3, 2, padding=1, ceil_mode=True)
        return f.cross_entropy(x.flatten(1) @ w["dense"], labels)

    shapes = {"shift": (8, 8), "conv": (4, 1, 3, 3), "scale": 4, "bias": 4, "dense": (36, 5)}
    x = np.random.default_rng(1).normal(size=(3, 2, 8, 8)).astype(np.float32)
    assert_agrees(ws, torch, ours, theirs, shapes, x, np.array([4, 0, 1]))


def test_tied_maxima_in_a_pool(ws, torch):
    x = np.random.default_rng(0).integers(2, size=(2, 2, 6, 6)).astype(np.float32)
    leaf = torch.tensor(x, requires_grad=True)
    torch.nn.functional.max_pool2d(leaf, 3, 2).sum().backward()
    gradient = ws.function(lambda x: ob.grad(ob.max_pool(x, 3, 2).sum(), x))(x)
    np.testing.assert_array_equal(gradient, leaf.grad)


def test_transformer_block(ws, torch):
    f = torch.nn.functional

    def ours(w, tokens):
        x = w["embedding"][tokens]
        batch, length, width = x.shape
        qkv = ob.split(ob.layer_norm(x, w["scale"], w["bias"]) @ w["qkv"], 3, axis=-1)
        q, k, v = (part.reshape(batch, length, 2, -1).swapaxes(1, 2) for part in qkv)
        is_past = ob.arange(length)[:, None] >= ob.arange(length)
        attention = ob.softmax(ob.where(is_past, q @ k.mT / np.sqrt(q.shape[-1]), -np.inf))
        x += (attention @ v).swapaxes(1, 2).reshape(batch, length, width)
        x += ob.gelu(x @ w["up"]) @ w["down"]
        return ob.cross_entropy((x @ w["embedding"].T)[:, :-1], tokens[:, 1:])

    def theirs(w, tokens):
        x = w["embedding"][tokens]
        qkv = (f.layer_norm(x, [8], w["scale"], w["bias"]) @ w["qkv"]).chunk(3, -1)
        heads = (part.unflatten(-1, (2, 4)).transpose(1, 2) for part in qkv)
        x = x + f.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        x = x + f.gelu(x @ w["up"]) @ w["down"]
        return f.cross_entropy((x @ w["embedding"].T)[:, :-1].mT, tokens[:, 1:])

    shapes = {
        "embedding": (11, 8),
        "scale": 8,
        "bias": 8,
        "qkv": (8, 24),
        "up": (8, 16),
        "down": (16, 8),
    }
    tokens = np.random.default_rng(1).integers(11, size=(3, 6))
    assert_agrees(ws, torch, ours, theirs, shapes, tokens)
