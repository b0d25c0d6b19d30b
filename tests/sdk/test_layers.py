"""Layers of `ob.nn` beside PyTorch's."""

import numpy as np
import pytest

import outboard as ob
from outboard import nn
from support import servers

CASES = {
    "GroupNorm": (
        lambda ws: nn.GroupNorm(ws, "0", 2, 6, eps=1e-3),
        lambda torch: torch.GroupNorm(2, 6, eps=1e-3),
        (2, 6, 3, 2),
    ),
    "RMSNorm": (
        lambda ws: nn.RMSNorm(ws, "0", 5),
        lambda torch: torch.RMSNorm(5, eps=1e-5),
        (2, 3, 5),
    ),
    "ConvTranspose": (
        lambda ws: nn.ConvTranspose(ws, "0", 4, 6, 3, 2, 1, groups=2, output_padding=1),
        lambda torch: torch.ConvTranspose2d(4, 6, 3, 2, 1, groups=2, output_padding=1),
        (2, 4, 3, 2),
    ),
    "ConvTranspose-1d": (
        lambda ws: nn.ConvTranspose(ws, "0", 2, 3, (2,), dilation=2, bias=False),
        lambda torch: torch.ConvTranspose1d(2, 3, 2, dilation=2, bias=False),
        (1, 2, 4),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_layer_and_its_gradients_match_pytorch(ws, case):
    torch = servers.need_module("torch")
    make_ours, make_theirs, shape = CASES[case]
    ours, theirs = make_ours(ws), torch.nn.Sequential(make_theirs(torch.nn))
    rng = np.random.default_rng(0)
    weights = dict(theirs.named_parameters())
    assert ours.parameters == list(weights)
    for name, weight in weights.items():
        assert ws.fetch(name).shape == weight.shape
        ws.feed(name, rng.normal(size=weight.shape).astype(np.float32))
        weight.data = torch.tensor(ws.fetch(name))

    @ws.function
    def run(x):
        y = ours(x)
        return y, ob.grad((y * y).sum(), {name: ws[name] for name in weights})

    x = rng.normal(size=shape).astype(np.float32)
    y, gradients = run(x)
    expected = theirs(torch.tensor(x))
    expected.square().sum().backward()
    np.testing.assert_allclose(y, expected.detach(), atol=1e-5)
    for name, weight in weights.items():
        np.testing.assert_allclose(gradients[name], weight.grad, rtol=1e-4, atol=1e-4)


def test_sequential_tells_only_the_layers_that_ask_whether_it_trains(ws):
    first = nn.Linear(ws, "first", 2, 3)
    net = nn.Sequential(first, np.tanh, nn.Sequential(nn.RMSNorm(ws, "norm", 3), nn.Dropout(1)))
    x = ws.tensor(np.float32([[1, 2]]))
    assert net.parameters == ["first.weight", "first.bias", "norm.weight"]
    assert (len(net), net[0], net[:2].parameters) == (3, first, first.parameters)
    assert net(x, training=True).tolist() == [[0, 0, 0]]
    np.testing.assert_array_equal(net(x, training=False), ob.rms_norm(ob.tanh(first(x))))
    with pytest.raises(TypeError, match="training"):
        net(x)


def test_a_layer_that_cannot_be_built_creates_nothing(ws):
    for wrong, message in [
        (lambda: nn.GroupNorm(ws, "norm", 4, 6), "6 channels do not make 4 groups"),
        (lambda: nn.ConvTranspose(ws, "up", 4, 3, 2, groups=2), "do not make 2 groups"),
        (lambda: nn.Sequential([ob.relu]), "not a list"),
    ]:
        with pytest.raises(ob.InvalidArgumentError, match=message):
            wrong()
    assert ws.blobs() == {}
