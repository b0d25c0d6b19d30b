"""Every form of `cross_entropy` agrees with PyTorch's, in value and in gradient."""

import numpy as np
import pytest

import outboard as ob
from support.servers import need_module


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("is_soft", [False, True])
def test_cross_entropy(ws, device, is_soft, is_weighted, smoothing, reduction):
    if device == "emulated":
        pytest.skip("the operator table has these kernels compiled for the host")
    torch = need_module("torch")
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 3, (4, 5, 3))
    labels = rng.random(logits.shape) if is_soft else rng.integers(-1, 5, (4, 3))
    weight = rng.random(5) if is_weighted else None
    settings = {"reduction": reduction} | ({} if is_soft else {"ignore_index": -1})

    @ws.function
    def ours(x, labels, smoothing):
        loss = ob.cross_entropy(
            x, labels, axis=1, weight=weight, label_smoothing=smoothing, **settings
        )
        return loss, ob.grad(loss.sum(), x)

    x = torch.tensor(logits, requires_grad=True)
    expected = torch.nn.functional.cross_entropy(
        x,
        torch.tensor(labels),
        torch.tensor(weight) if is_weighted else None,
        label_smoothing=smoothing,
        **settings,
    )
    expected.sum().backward()
    loss, gradient = ours(logits, labels, smoothing)
    np.testing.assert_allclose(loss, expected.detach().numpy(), rtol=1e-10)
    np.testing.assert_allclose(gradient, x.grad.numpy(), atol=1e-10)
