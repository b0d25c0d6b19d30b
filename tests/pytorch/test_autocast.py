"""Mixed precision: `torch.autocast` and `torch.amp.GradScaler`."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from outboard.torch._lazy import graphs
from support import torch_models

DEVICE = "outboard"


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16])
def test_operators_have_the_dtypes_that_they_have_on_cuda(narrow):
    wide = torch.randn(2, 4, 4, device=DEVICE)
    lstm, labels = nn.LSTM(4, 4).to(DEVICE), torch.zeros(2, 4, dtype=torch.long, device=DEVICE)
    with torch.autocast(DEVICE, narrow):
        x = wide @ wide
        in_16_bits = [
            x.relu(),
            functional.linear(wide, wide[0]),
            functional.conv1d(wide, wide),
            functional.scaled_dot_product_attention(wide, x, x),
            lstm(wide)[0],
            torch.addcmul(x, x, x),
            x.sum(dtype=narrow),
        ]
        in_32_bits = [
            x + wide,
            x.softmax(-1),
            x.sum(),
            x**2,
            functional.layer_norm(x, [4]),
            functional.cross_entropy(x, labels),
            torch.dot(x[0, 0], wide[0, 0]),
            torch.ones(2, 2) @ torch.ones(2, 2),
        ]
        assert (wide.double() @ wide.double()).dtype == torch.float64
        assert labels.sum().dtype == torch.int64
    assert [y.dtype for y in in_16_bits] == [narrow] * len(in_16_bits)
    assert [y.dtype for y in in_32_bits] == [torch.float32] * len(in_32_bits)
    assert all(y.isfinite().all() for y in in_16_bits + in_32_bits)


@pytest.mark.parametrize("make", [torch_models.llama, torch_models.lstm_tagger])
def test_training_in_16_bits_follows_training_in_32(make):
    task = make()
    mixed = task._replace(loss=torch.autocast(DEVICE, torch.bfloat16)(task.loss))
    expected = torch_models.losses(task, "cpu", steps=3)
    assert torch_models.losses(mixed, DEVICE, steps=3) == pytest.approx(expected, rel=0.01)


def test_a_scaler_grows_backs_off_and_skips_as_on_the_cpu():
    layer = nn.Linear(3, 2)

    def train(device):
        model = copy.deepcopy(layer).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scaler, scales = torch.amp.GradScaler(device, growth_interval=2), []
        for fill in (1, 2, torch.inf, 3, torch.nan, 1, 1):
            optimizer.zero_grad()
            scaler.scale(model(torch.full((3,), float(fill), device=device)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return scales, model.weight.cpu()

    torch.testing.assert_close(train(DEVICE), train("cpu"))


def test_tf32_may_be_allowed_through_the_setting_of_a_back_end():
    x, matmul = torch.eye(2, device=DEVICE), torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert (x @ x).tolist() == [[1, 0], [0, 1]]
        assert graphs.allows_tf32()
    finally:
        matmul.fp32_precision = before
