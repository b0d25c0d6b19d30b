"""`torch.compile` with the back end "outboard", against the CPU without it."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import outboard as ob
from outboard.torch._lazy import record
from support import servers, torch_models

compiled = functools.partial(torch.compile, backend="outboard")


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def outcome(function, inputs, device):
    """A function's results, its inputs afterwards, and the gradients of its first result."""
    inputs = [x.detach().to(device, copy=True).requires_grad_(x.requires_grad) for x in inputs]
    results = function(*inputs)
    if results[0].requires_grad:
        results[0].square().sum().backward()
    return results, inputs, [x.grad for x in inputs]


def assert_as_on_the_cpu(function, *inputs, run=None):
    run = run or compiled(function)
    for _ in range(2):
        inputs = [torch.randn_like(x).requires_grad_(x.requires_grad) for x in inputs]
        found, expected = outcome(run, inputs, "outboard"), outcome(function, inputs, "cpu")
        torch.testing.assert_close(found, expected, check_device=False, atol=1e-4, rtol=1e-4)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


@pytest.mark.parametrize(
    "make", [torch_models.resnet18, torch_models.lstm_tagger, torch_models.llama]
)
def test_training_gives_the_losses_of_the_cpu(make):
    task = make()
    expected = torch_models.losses(task, "cpu", steps=3)
    is_whole = make is not torch_models.lstm_tagger  # Dynamo leaves recurrent layers out.
    task = task._replace(loss=compiled(task.loss, fullgraph=is_whole))
    assert torch_models.losses(task, "outboard", steps=3) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("backend", ["outboard", "inductor"])
def test_forward_and_backward_are_one_instruction_each(backend):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).to("outboard")
    x = torch.randn(2, 5, 16).to("outboard")
    run, seed = torch.compile(layer, backend=backend, fullgraph=True), torch.ones_like(x)
    torch.outboard.synchronize()
    torch.autograd.grad(run(x), list(layer.parameters()), seed)
    instructions = record.main.instructions
    forward, backward = (
        [step.operator for step in i.fragment.skeleton.steps] for i in instructions
    )
    assert forward.count("outboard.AttentionWithDropout") == 1
    assert not any("Softmax" in operator for operator in forward + backward)


@pytest.mark.parametrize("dynamic", [None, True])
def test_shapes_change_and_buffers_are_written(dynamic):
    model = nn.Sequential(nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3), nn.LeakyReLU(0.2), nn.Flatten())
    moved = copy.deepcopy(model).to("outboard")
    run = compiled(moved, fullgraph=True, dynamic=dynamic)
    for shape in [(4, 2, 5), (6, 2, 7), (3, 2, 9), (6, 2, 7)]:
        x = torch.randn(shape)
        run(x.to("outboard")).square().sum().backward()
        model(x).square().sum().backward()
    torch.testing.assert_close(moved.state_dict(), model.state_dict(), check_device=False)
    torch.testing.assert_close(moved[1].weight.grad.cpu(), model[1].weight.grad)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            torch.testing.assert_close(run.eval()(x.to("outboard")).cpu(), model.eval()(x))


@pytest.mark.parametrize("around", ["nothing", "the graph", "a part of the graph"])
def test_dropout_is_new_at_each_call_and_the_same_in_backward(around):
    def drop(x):
        return functional.dropout(x, 0.5)

    recomputing = functools.partial(checkpoint, use_reentrant=False)
    run = {
        "nothing": compiled(drop),
        "the graph": functools.partial(recomputing, compiled(drop)),
        "a part of the graph": compiled(lambda x: recomputing(drop, x), fullgraph=True),
    }[around]
    x = torch.ones(500, device="outboard", requires_grad=True)
    torch.manual_seed(3)
    first, second = run(x), run(x)
    assert not first.equal(second)
    assert torch.autograd.grad(first.sum(), x)[0].equal(first)
    torch.manual_seed(3)
    assert drop(x).equal(first)


def breaks(x, w):
    y = (x @ w).relu()
    text = f"{y.sum():.2f} {y} {y.tolist()}"
    y = y.tanh() if y.sum().item() > 0 and text else y
    return (y[y > 0.1].sum() + y.cpu().sum().to(x.device),)


def leaves_a_result_unused(x, w):
    return x.exp(), w.sin(), x.argmax()


def returns_views(x, w):
    y = x @ w
    return y[0], y.t(), x.detach()[1]


def writes_through_a_view_after_a_break(x, w):
    y = x @ w
    row = y[0]
    torch._dynamo.graph_break()
    row.mul_(3)
    y += 1
    return (y,)


def views_by_strides(x, w):
    y = (x @ w).t()
    torch._dynamo.graph_break()
    return (y.t().view(-1) * 2,)


def writes_to_one_of_two_views(x, w):
    y = x.detach().clone()
    row = y[0]
    torch._dynamo.graph_break()
    row.add_(1)
    return (y @ w,)


def has_constants(x, w):
    return (
        x * torch.tensor([1.0, 2.0, 3.0], device=x.device) + torch.arange(3).to(x.device),
        w + 0,
    )


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, seed):
        return seed.clamp(-1, 1) * ctx.saved_tensors[0]


def has_its_own_backward(x, w):
    return (Clipped.apply(x) @ w,)


@pytest.mark.parametrize(
    "function",
    [
        breaks,
        leaves_a_result_unused,
        returns_views,
        writes_through_a_view_after_a_break,
        views_by_strides,
        writes_to_one_of_two_views,
        has_constants,
        has_its_own_backward,
    ],
)
def test_a_function_does_what_it_does_on_the_cpu(function):
    assert_as_on_the_cpu(function, leaf(2, 3), leaf(3, 4))


def test_dynamo_compiles_none_of_our_code():
    files = []

    def noting(graph, inputs):
        files.append(torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().f_code)
        return graph

    def function(x):
        torch.outboard.synchronize()
        print(x, x.tolist())
        return torch.nonzero(x).sum() + x.erfinv()

    torch.compile(function, backend=noting)(torch.rand(3, dtype=torch.float64).to("outboard"))
    assert {code.co_filename for code in files} == {__file__}


def test_changing_numbers_and_draws_on_the_cpu_do_not_go_stale():
    scale, x = compiled(lambda x, rate: x * rate), torch.ones(2, device="outboard")
    rates = [0.5, 0.25, 3.0, 0.25]
    assert [scale(x, rate)[0].item() for rate in rates] == rates
    draw = compiled(lambda x: x * torch.rand(2).to(x.device))
    torch.manual_seed(1)
    found = [draw(x).tolist() for _ in range(3)]
    torch.manual_seed(1)
    assert found == [torch.rand(2).tolist() for _ in range(3)]


def test_a_static_tensor_is_read_and_written_at_each_call():
    total = torch.zeros(2, device="outboard")
    torch._dynamo.mark_static_address(total, guard=True)
    add = compiled(lambda x: total.add_(x) * 2, fullgraph=True)
    assert [add(torch.ones(2, device="outboard"))[0].item() for _ in range(3)] == [2, 4, 6]
    assert total.tolist() == [3, 3]


@pytest.mark.parametrize("way", ["step", "model within a function", "function"])
def test_a_whole_step_may_be_compiled(way):
    model = nn.Sequential(nn.Embedding(torch_models.VOCABULARY, 7), nn.LogSoftmax(-1))
    task, wrap = torch_models.lstm_tagger()._replace(model=model), compiled
    expected = torch_models.losses(task, "cpu", steps=3)
    if way == "model within a function":
        task, wrap = task._replace(loss=compiled(task.loss, fullgraph=True)), ob.torch.function
    elif way == "function":
        wrap = lambda step: compiled(ob.torch.function(step))  # noqa: E731
    assert torch_models.losses(task, "outboard", wrap, 3) == pytest.approx(expected, abs=1e-3)


def test_autocast_applies():
    run, x = compiled(lambda x: (x @ x).softmax(0) @ x), torch.randn(3, 3).to("outboard")
    assert run(x).dtype == torch.float32
    with torch.autocast("outboard", torch.bfloat16):
        assert run(x).dtype == torch.bfloat16


def test_backward_refuses_an_input_that_has_changed_and_a_second_order():
    run, x, w = compiled(lambda x, w: x @ w), leaf(2, 2).to("outboard"), leaf(2, 2).to("outboard")
    with pytest.raises(ob.UnsupportedError, match="gradients of gradients"):
        torch.autograd.grad(run(x, w).sum(), x, create_graph=True)
    y = run(x, w)
    w.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_late_error_names_the_line_of_the_call():
    run, table = compiled(lambda i, table: table[i] + 1), torch.ones(3, 2, device="outboard")
    with pytest.raises(ob.Error, match=r"test_compile\.py:\d+"):
        run(torch.tensor([7]).to("outboard"), table).cpu()


def test_a_model_on_the_cpu_is_told_to_move():
    with pytest.raises(ob.UnsupportedError, match=r"test_compile\.py:\d+.*\.to\('outboard'\)"):
        compiled(nn.Linear(2, 2))(torch.ones(2))
    with pytest.warns(UserWarning, match="stays on this machine"):
        assert compiled(lambda lengths: lengths + 1)(torch.arange(2)).tolist() == [1, 2]


def test_importing_the_device_leaves_dynamo_for_later():
    servers.run_python("""
import sys, outboard.torch, torch
assert "torch._dynamo" not in sys.modules
torch.compile(torch.sin, backend="outboard")
""")


def test_the_step_of_an_optimizer_on_the_cpu_is_still_compiled():
    x, graphs = torch.ones(2, requires_grad=True), []
    optimizer = torch.optim.SGD([x], 1)
    x.sum().backward()
    torch.compile(optimizer.step, backend=lambda graph, _: graphs.append(graph) or graph)()
    assert (len(graphs), x.tolist()) == (1, [0, 0])
