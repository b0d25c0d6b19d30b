"""Layers against the CPU, in what PyTorch's own samples of operators leave out."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import rnn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import outboard as ob
from support.torch_programs import primitives_of

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")

DEVICE = "outboard"
attend = functional.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def outcome(layer, inputs, device, order):
    """Return a layer's results, its gradients up to an order, and its buffers."""
    layer = copy.deepcopy(layer).to(device) if isinstance(layer, nn.Module) else layer
    inputs = tree_map_only(
        torch.Tensor,
        lambda x: x.to(device, copy=True).requires_grad_(x.is_floating_point()),
        inputs,
    )
    state = [*layer.parameters(), *layer.buffers()] if isinstance(layer, nn.Module) else []
    sources = [x for x in tree_leaves([inputs, state]) if getattr(x, "requires_grad", False)]
    found = last = [y for y in tree_leaves(layer(*inputs)) if y is not None]
    for left in reversed(range(order)):
        total = sum(y.sin().sum() for y in last)
        last = torch.autograd.grad(total, sources, create_graph=left > 0, materialize_grads=True)
        found = [*found, *last]
    return [x.detach().cpu() for x in [*found, *state]]


def agrees(layer, *inputs, order=1, tolerance=1e-4):
    actual, expected = (outcome(layer, inputs, device, order) for device in (DEVICE, "cpu"))
    assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


LAYERS = {
    "grouped": (lambda: nn.Conv2d(4, 6, 3, 2, 1, 2, groups=2), (2, 4, 7, 8)),
    "transposed": (lambda: nn.ConvTranspose1d(4, 2, 3, 2, 1, 1, groups=2), (2, 4, 5)),
    "batch": (lambda: nn.BatchNorm2d(3, momentum=None), (4, 3, 2, 2)),
    "frozen": (lambda: nn.BatchNorm1d(3, affine=False).eval(), (4, 3)),
    "instance": (lambda: nn.InstanceNorm1d(3, track_running_stats=True), (2, 3, 5)),
    "group": (lambda: nn.GroupNorm(2, 4), (2, 4, 3)),
    "layer": (lambda: nn.LayerNorm((3, 4)), (2, 3, 4)),
    "rms": (lambda: nn.RMSNorm(4), (2, 3, 4)),
    "max": (lambda: nn.MaxPool2d(3, 2, 1, return_indices=True, ceil_mode=True), (2, 6, 7)),
    "average": (lambda: nn.AvgPool2d(3, 2, 1, True, divisor_override=2), (1, 2, 6, 7)),
    "adaptive": (lambda: nn.AdaptiveAvgPool2d((3, 2)), (1, 2, 7, 4)),
    "upsample": (lambda: nn.Upsample(scale_factor=1.7, mode="bilinear"), (1, 2, 3, 5)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_has_the_first_and_second_gradients_of_the_cpu(name):
    make, shape = LAYERS[name]
    agrees(make().double(), torch.randn(shape, dtype=torch.float64), order=2, tolerance=1e-8)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_works_in_16_bits(name):
    make, shape = LAYERS[name]
    agrees(make().bfloat16(), torch.randn(shape, dtype=torch.bfloat16), tolerance=0.1)


def test_weight_norm():
    agrees(nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 2), dim=2), torch.randn(2, 2, 4))


@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax])
def test_a_softmax_of_an_infinite_maximum_is_nan(function):
    agrees(function, torch.tensor([[-torch.inf] * 2, [torch.inf, 0], [-torch.inf, 0]]), 1, order=0)


def test_cross_entropy_of_an_infinite_maximum_is_nan_and_so_is_its_gradient():
    scores = torch.tensor([[-torch.inf] * 2, [torch.inf, 0], [-torch.inf, 0]])
    agrees(nn.CrossEntropyLoss(reduction="none"), scores, torch.tensor([0, 0, 1]))


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_sampling_at_coordinates_that_are_not_finite(mode, padding):
    values = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.1])
    grid = torch.cartesian_prod(values, values).view(1, 4, 4, 2)
    agrees(functional.grid_sample, torch.randn(1, 2, 3, 5), grid, mode, padding, False, order=0)


def test_exponentials_of_small_and_large_matrices():
    x = torch.randn(3, 4, 4, dtype=torch.float64) * torch.tensor([1e-3, 1, 300]).view(3, 1, 1)
    agrees(lambda x: (x - x.mT).matrix_exp(), x, tolerance=1e-10)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_cross_entropy_with_all_of_its_options(reduction):
    def loss(scores, labels, weights):
        options = {"ignore_index": 1, "label_smoothing": 0.2, "reduction": reduction}
        return functional.cross_entropy(scores, labels, weights.detach(), **options)

    agrees(loss, torch.randn(4, 3, 5), torch.randint(3, (4, 5)), torch.rand(3), order=2)


@pytest.mark.parametrize("loss", [functional.cross_entropy, functional.nll_loss])
@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_out_of_range_is_an_error(loss, label):
    with pytest.raises(ob.InvalidArgumentError, match=r"test_layers.py:\d+: .*label"):
        loss(torch.randn(2, 3).to(DEVICE), torch.tensor([0, label]).to(DEVICE)).item()


def test_a_probability_out_of_range_is_an_error():
    x = torch.tensor([0.5, 1.5]).to(DEVICE)
    with pytest.raises(ob.Error, match="input should be between 0 and 1"):
        functional.binary_cross_entropy(x, x / 2).item()


@pytest.mark.parametrize("labels", [[[1, 2, 2], [3, 0, 0], [1, 1, 1]], [1, 2, 2, 3, 1, 1, 1]])
def test_ctc_of_padded_or_joined_labels(labels):
    def loss(logs, labels):
        return functional.ctc_loss(logs, labels, [6, 2, 4], [3, 1, 3], zero_infinity=True)

    agrees(loss, torch.randn(6, 3, 4).log_softmax(2), torch.tensor(labels))


@pytest.mark.parametrize("ends", [[0, 9, 9, 12], [1, 2, 3, 12], [3, 6, 9, 12]])
def test_products_in_groups(ends):
    ends = torch.tensor(ends, dtype=torch.int32)
    agrees(torch._grouped_mm, torch.randn(12, 8), torch.randn(4, 8, 4), ends)


@pytest.mark.parametrize("size", [(2, 3), (3, 2, 2)])
def test_fractional_pooling_at_given_samples(size):
    pool = getattr(functional, f"fractional_max_pool{len(size)}d")
    x, samples = torch.randn(2, 3, *[7] * len(size)), torch.rand(2, 3, len(size))
    agrees(lambda x, at: pool(x, size, 4, None, True, at.detach()), x, samples)


def test_dropout_keeps_its_share_and_passes_the_gradient_through_it():
    x = torch.ones(10_000, device=DEVICE, requires_grad=True)
    y = functional.dropout(x, 0.2)
    y.sum().backward()
    assert y.cpu().unique().tolist() == [0, 1.25]
    assert y.mean().item() == pytest.approx(1, abs=0.02)
    assert torch.equal(x.grad, y)
    assert not torch.equal(functional.dropout(x, 0.2), y)


@pytest.mark.parametrize(
    ("q", "k", "mask", "options"),
    [
        ((3, 4), (5, 4), None, {"is_causal": True}),
        ((2, 3, 4), (2, 5, 4), torch.randn(2, 1, 5), {"scale": 0.3}),
        ((2, 4, 3, 4), (2, 2, 5, 4), torch.ones(3, 5).tril(-1).bool(), {"enable_gqa": True}),
        ((1, 1, 3, 4), (2, 2, 5, 4), torch.randn(3, 1), {}),
        ((2, 3, 2, 3, 4), (3, 1, 5, 4), torch.randn(2, 1, 1, 3, 5), {}),
    ],
)
def test_attention_of_any_rank(q, k, mask, options):
    operands = torch.randn(q), torch.randn(k), torch.randn(*k[:-1], 6), mask
    agrees(lambda *operands: attend(*operands, **options), *operands, order=2)


def test_attention_drops_the_same_weights_in_backward():
    q, k = torch.randn(2, 1, 1, 32, 4).to(DEVICE)
    v = torch.eye(32)[None, None].to(DEVICE).requires_grad_()
    weights = attend(q, k, v, dropout_p=0.5)
    assert (weights == 0).float().mean().item() == pytest.approx(0.5, abs=0.06)
    assert_close(torch.autograd.grad(weights, v, v.detach())[0].cpu(), weights.mT.cpu())


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_attention_under_the_transforms_of_torch_func():
    def transformed(x):
        slopes = torch.vmap(torch.func.grad(lambda x: attend(x, x, x).sum()))(x)
        return slopes, torch.func.jvp(lambda x: attend(x, x, x), (x,), (slopes,))

    with sdpa_kernel(SDPBackend.MATH):  # The CPU's fused kernel has no forward mode.
        agrees(transformed, torch.randn(2, 3, 4), order=0)


def test_attention_refuses_operands_that_do_not_fit():
    q = torch.randn(2, 3, 4).to(DEVICE)
    with pytest.raises(RuntimeError, match="same floating dtype"):
        attend(q, q.double(), q)
    with pytest.raises(RuntimeError, match=r"but got \[\[2, 3, 4\], \[2, 4, 3\]"):
        attend(q, q.mT, q)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_a_step_attends_once_in_each_direction(dropout):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).to(DEVICE), torch.randn(2, 5, 8).to(DEVICE)
    found = primitives_of(
        lambda: [y := model(x).sum(), *torch.autograd.grad(y, model.parameters())]
    )
    assert (found.count("attention"), found.count("attention_gradient")) == (2, 2)


def test_attention_stays_whole_in_inference_mode():
    with torch.inference_mode():
        q = torch.randn(2, 3, 4).to(DEVICE)
        assert primitives_of(lambda: [attend(q, q, q, is_causal=True)]).count("attention") == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_transformer_evaluates(mode):
    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=True).eval()
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    inputs = torch.randn(2, 5, 8), torch.randn(2, 4, 8), None, None, None, padding, None, padding
    expected = model(*inputs)
    model.to(DEVICE)
    with mode():
        actual = model(*tree_map_only(torch.Tensor, lambda x: x.to(DEVICE), inputs))
    assert_close(actual.cpu(), expected)


RECURRENT = {
    "lstm": lambda: nn.LSTM(3, 4, 2, bidirectional=True),
    "projected": lambda: nn.LSTM(3, 4, 2, bias=False, bidirectional=True, proj_size=2),
    "gru": lambda: nn.GRU(3, 4, 2, batch_first=True),
    "tanh": lambda: nn.RNN(3, 4, bidirectional=True),
    "relu": lambda: nn.RNN(3, 4, 2, "relu", False),
}


class Packing(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        y, last = self.layer(rnn.pack_padded_sequence(x, [2, 4, 1], True, enforce_sorted=False))
        return *rnn.pad_packed_sequence(y, padding_value=7, total_length=6), last


@pytest.mark.parametrize("name", RECURRENT)
def test_a_recurrent_layer_over_packed_sequences(name):
    agrees(Packing(RECURRENT[name]()), torch.randn(3, 5, 3))


@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (lambda: nn.LSTM(3, 4, 2, proj_size=2), [(5, 3), [(2, 2), (2, 4)]]),
        (lambda: nn.GRU(3, 4, bidirectional=True, batch_first=True), [(2, 5, 3), (2, 2, 4)]),
        (lambda: nn.LSTMCell(3, 4), [(2, 3), [(2, 4), (2, 4)]]),
        (lambda: nn.GRUCell(3, 4, bias=False), [(2, 3), (2, 4)]),
        (lambda: nn.RNNCell(3, 4), [(3,), (4,)]),
    ],
)
def test_a_recurrent_layer_from_a_given_state(make, shapes):
    inputs = [torch.randn(s) if type(s) is tuple else tuple(map(torch.randn, s)) for s in shapes]
    agrees(make(), *inputs, order=2)


def test_dropout_acts_between_recurrent_layers_in_training():
    layer, x = nn.GRU(3, 4, 2, dropout=0.5).to(DEVICE), torch.randn(5, 2, 3).to(DEVICE)
    assert not torch.equal(layer(x)[0], layer(x)[0])
    assert layer(x)[0].all()
    assert torch.equal(layer.eval()(x)[0], layer(x)[0])


def test_a_recurrent_layer_is_not_unrolled_and_runs_forward_once():
    layer, x = nn.LSTM(3, 4).to(DEVICE), torch.randn(500, 2, 3).to(DEVICE)
    found = primitives_of(
        lambda: [y := layer(x)[0].sum(), *torch.autograd.grad(y, layer.parameters())]
    )
    assert len(found) < len(x)
    assert found.count("loop") == 3  # The last trip's gradient is a loop of its own.
