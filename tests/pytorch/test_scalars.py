"""Python numbers at the edges of a dtype's range."""

import math

import pytest
import torch

pytestmark = pytest.mark.filterwarnings("ignore:Outboard keeps compiling")


def outcome(function, dtype, number, device):
    x = torch.ones(2, dtype=dtype, device=device)
    try:
        return function(x, number).tolist()
    except RuntimeError as error:
        return str(error)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
@pytest.mark.parametrize("function", [torch.mul, torch.add, torch.lt, torch.Tensor.mul_])
def test_an_int_beyond_int64_counts_as_on_the_cpu(function, dtype):
    for number in (3, 2**63, 10**19, 2**64 - 1, -(2**63)):
        ours, theirs = (outcome(function, dtype, number, d) for d in ("outboard", "cpu"))
        assert ours == theirs


def first(x):
    return torch.zeros(1, dtype=torch.int64, device=x.device)


STORING = {
    "fill_": torch.Tensor.fill_,
    "full_like": torch.full_like,
    "masked_fill": lambda x, n: x.masked_fill(x > 0, n),
    "masked_fill_": lambda x, n: x.masked_fill_(x > 0, n),
    "index_fill": lambda x, n: x.index_fill(0, first(x), n),
    "scatter": lambda x, n: x.scatter(0, first(x), n),
}
CONVERTING = {
    "clamp": lambda x, n: x.clamp(max=n),
    "clamp_min_": torch.Tensor.clamp_min_,
    "where": lambda x, n: torch.where(x > 0, n, x),
}
EDGES = {
    torch.int8: [127, 200, -129],
    torch.uint8: [255, 300, -1],
    torch.int64: [2**63 - 1, 2**63],
    torch.float32: [1e38, 1e39, math.inf],
}


@pytest.mark.parametrize("name", STORING | CONVERTING)
def test_a_number_that_a_dtype_cannot_hold_is_refused_as_on_the_cpu(name):
    function = (STORING | CONVERTING)[name]
    halves = {torch.float16: [-65504.0, -1e9]} if name in STORING else {}
    for dtype, numbers in (EDGES | halves).items():
        for number in numbers:
            ours, theirs = (outcome(function, dtype, number, d) for d in ("outboard", "cpu"))
            assert ours == theirs, (dtype, number)
