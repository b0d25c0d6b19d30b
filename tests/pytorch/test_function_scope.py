"""What a recorded step uses from around it is followed, or refused. It never goes stale."""

import functools
import numbers
import queue
import random
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import outboard as ob
from outboard.torch import function
from support.torch_functions import compare, snapshot
from support.torch_loops import batch, classifier, train


def swap_weight(model):
    model[0].weight = nn.Parameter(torch.ones_like(model[0].weight))


CHANGES = {
    "eval": lambda model: model.eval(),
    "attribute": lambda model: setattr(model[1], "eps", 0.5),
    "parameter": swap_weight,
    "data": lambda model: setattr(model[0].weight, "data", model[0].weight.detach() * 2),
    "in place": lambda model: nn.init.eye_(model[0].weight),
    "frozen": lambda model: model[0].requires_grad_(False),
    "layer": lambda model: model.append(nn.Tanh()),
    "hook": lambda model: model[0].register_forward_hook(lambda _, __, y: y.abs()),
    "tensor hook": lambda model: model[0].weight.register_hook(lambda grad: grad * 3),
    "moved": lambda model: model.cpu().to(model.home),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_to_a_module_is_followed(change):
    def program(device, wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 3, bias=False), nn.BatchNorm1d(3)).to(device)
        model.home = device
        step = wrap(functools.partial(train, model, torch.optim.SGD(model.parameters(), 0.1)))
        for number in range(4):
            if number == 2:
                change(model)
            yield step(*batch(device, number)), model.state_dict()

    compare(program)


def test_modes_go_back_and_forth_without_recording_again():
    def program(device, wrap):
        model = nn.BatchNorm1d(6).to(device)
        step = wrap(lambda x: model.train()(x))
        evaluate = wrap(lambda x: model.eval()(x))
        for number in range(4):
            yield step(batch(device, number)[0]), model.training
            yield evaluate(batch(device, 9)[0]), model.training

    compare(program, 3)


def test_a_step_that_freezes_parameters_does_so_at_each_call():
    def program(device, wrap):
        model, optimizer = classifier(device)

        @wrap
        def step(x, y):
            train(model, optimizer, x, y)
            model[0].requires_grad_(False)

        for number in range(4):
            model.requires_grad_(True) if number % 2 else None
            step(*batch(device, number))
            yield list(model.parameters()), model[0].weight.requires_grad

    compare(program)


def test_variables_arrays_and_cpu_tensors_are_followed():
    def program(device, wrap):
        config, scale = types.SimpleNamespace(shift=1.0), torch.tensor(2.0)
        table, shared = np.zeros(2000, np.float32), np.zeros(6, np.float32)

        @wrap
        def step(x):
            x = x + torch.from_numpy(shared).to(device) + torch.tensor(table, device=device)[-1]
            return x * scale + config.shift

        x, _ = batch(device, 0)
        for change in (int, scale.numpy().fill, table.fill, shared.fill):
            change(5)
            yield step(x), step(x)
        config.shift = 3.0
        yield step(x)

    compare(program, 5)


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(6))
        self.cache, self.last, self.seen = None, None, 0

    def forward(self, x):
        if self.cache is None:
            self.cache = torch.arange(6.0, device=x.device)
        self.seen += 1
        self.mean, self.last = 0.9 * self.mean + x.mean(0) / self.seen, x
        return self.mean * self.cache if self.seen % 2 else self.mean


def test_what_a_module_rebinds_is_followed():
    def program(device, wrap):
        step = wrap(model := Averaging().to(device))
        for number in range(7):
            earlier = model.mean
            yield step(batch(device, number)[0]), earlier, model.mean, model.last, model.seen

    compare(program, 3)


def test_state_may_be_made_lazily():
    def program(device, wrap):
        total = None

        @wrap
        def step(x):
            nonlocal total
            if total is None:
                total = x.clone()
            return total.add_(x)

        for number in range(4):
            yield step(batch(device, number)[0]), total

    compare(program, 2)


@pytest.mark.filterwarnings("error:.*counts only while")
def test_a_step_may_scale_its_own_rate():
    def program(device, wrap):
        weight = torch.ones(2, device=device, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0.25)
        (group,) = optimizer.param_groups

        @wrap
        def step():
            optimizer.zero_grad()
            weight.square().sum().backward()
            optimizer.step()
            group["lr"] *= 0.5

        for _ in range(5):
            yield step(), weight, group["lr"]

    compare(program)


def test_counters_and_prints_run_only_while_recording(capsys):
    calls, model = 0, nn.Tanh()
    model.calls = 0

    @function
    def step(x):
        nonlocal calls
        calls += 1
        model.calls += 1
        print(f"{x.sum().item():.1f} {x.sum():.1f}", x)
        return x if torch.rand([]) < 0.0 else model(x)

    with pytest.warns(RuntimeWarning, match="counts only while the step is recorded") as caught:
        results = [step(torch.full([1], 1.0 + k).to("outboard")).item() for k in range(3)]
    assert results == pytest.approx(torch.arange(1.0, 4).tanh().tolist())
    assert {str(x.message).split("`")[1] for x in caught} == {"calls", "model.calls"}
    assert (calls, model.calls) == (1, 1)
    assert capsys.readouterr().out == "1.0 1.0 tensor([1.], device='outboard:0')\n"


HERE = r"at test_function_scope\.py:\d+: .*"
REFUSALS = {
    "append": (lambda box, loss: box.losses.append(loss), r"a tensor in `box\.losses`"),
    "total": (lambda box, loss: setattr(box, "total", box.total + loss.item()), HERE + "a number"),
    "float": (lambda box, loss: float(loss.detach()), HERE + "plain number"),
    "numpy": (lambda box, loss: loss.detach().cpu().numpy(), HERE + "plain number"),
    "random": (lambda box, loss: random.random(), "`random.random`"),
    "np.random": (lambda box, loss: np.random.rand(), "`np.random.rand`"),
    "torch.randn": (lambda box, loss: torch.randn(2), HERE + "CPU generator"),
    "LayerDrop": (lambda box, loss: torch.rand([]) < 0.1, HERE + "CPU generator"),
    "new generator": (lambda box, loss: np.random.default_rng().random(), HERE + "new generator"),
    "text": (lambda box, loss: {"loss": f"loss {loss.item():.1f}"}, "format it outside"),
    "kept text": (lambda box, loss: box.losses.append(f"{loss:.3f}"), "format it outside"),
    "queue": (lambda box, loss: box.queue.get(), HERE + "a queue"),
    "thread": (lambda box, loss: box.pool.submit(torch.ones, 1, device=loss.device).result(), HERE),
    "iterator": (lambda box, loss: next(box.numbers), r"`box\.numbers`"),
    "CPU tensor": (lambda box, loss: box.count.add_(1), HERE + "CPU tensor"),
    "data": (lambda box, loss: setattr(box.bias, "data", box.bias.data + 1), r"0\.bias"),
    "LBFGS": (lambda box, loss: box.lbfgs.step(lambda: loss), "LBFGS"),
    "late step": (lambda box, loss: (box.scheduler.step(), box.optimizer.step()), "put that last"),
    "late rate": (lambda box, loss: box.scheduler.step() or box.optimizer.param_groups, "a rate"),
}


@pytest.mark.parametrize(("deed", "message"), REFUSALS.values(), ids=REFUSALS)
def test_what_cannot_be_followed_is_refused_and_leaves_the_model_as_it_was(deed, message):
    model, optimizer = classifier("outboard")
    box = types.SimpleNamespace(losses=[], total=0.0, numbers=iter(range(9)), count=torch.zeros(1))
    box.bias, box.lbfgs = model[0].bias, torch.optim.LBFGS(model.parameters())
    box.optimizer, box.scheduler = optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1)
    box.queue, box.pool = queue.Queue(), ThreadPoolExecutor(1)
    before = snapshot(model.state_dict())
    step = function(lambda x, y: deed(box, train(model, optimizer, x, y)))
    with box.pool, pytest.raises(ob.TracingError, match=message):
        step(*batch("outboard", 0))
    torch.testing.assert_close(snapshot(model.state_dict()), before, atol=0, rtol=0)
    assert model[0].weight.grad is None
    expected = train(*classifier("cpu"), *batch("cpu", 0)).item()
    assert train(model, optimizer, *batch("outboard", 0)).item() == pytest.approx(expected)


def counting_step():
    count = 0

    def step(x):
        nonlocal count
        count += 1
        return x * count

    return step


def averaging_step():
    box = types.SimpleNamespace(mean=torch.zeros(1, device="outboard"))

    def step(x):
        box.mean = box.mean + x
        return box.mean

    return step


def drawing_step():
    rng = np.random.default_rng(0)
    return lambda x: x + 0 * rng.normal()


@pytest.mark.parametrize(
    ("make", "name"),
    [(counting_step, "count"), (averaging_step, "box.mean"), (drawing_step, "rng")],
)
def test_a_variable_that_keeps_changing_is_refused_before_it_goes_stale(make, name):
    step, x = function(make()), torch.ones(1, device="outboard")
    assert step(x).item() == 1
    with pytest.raises(ob.TracingError, match=f"`{name}`"):
        step(x)


def test_a_write_to_memory_that_an_argument_shares_is_refused():
    step, x = function(lambda a, b: a.add_(1) + b), torch.ones(2, device="outboard")
    assert step(x.clone(), x).tolist() == [3, 3]
    with pytest.raises(ob.TracingError, match="pass a clone"):
        step(x, x)
    with pytest.raises(ob.TracingError, match="pass a clone"):
        step(*[torch.ones(2)] * 2)


def test_a_gradient_that_an_argument_shares_or_hooks_is_refused():
    x, y, w, hooked = (torch.ones(1, device="outboard", requires_grad=True) for _ in range(4))
    hooked.register_hook(lambda grad: grad * 10)
    step = function(lambda a, b: (2 * a + 3 * b + w).sum().backward())
    for a, b in [(x, x), (x, w), (x, hooked)]:
        with pytest.raises(ob.TracingError, match="gradient of an argument"):
            step(a, b)
    step(x, y)
    assert [leaf.grad.item() for leaf in (x, y, w)] == [2, 3, 1]
    assert function(torch.add)(x, x).item() == 2


def test_a_number_is_an_instance_of_its_type():
    def program(device, wrap):
        @wrap
        def step(x, scale):
            total, count = x.sum().item(), (x > 0).sum().item()
            kinds = [(scale, float), (scale, int), (total, numbers.Real), (count, int)]
            return x * scale, [isinstance(*pair) for pair in kinds]

        for scale in (0.5, 3.0):
            yield step(batch(device, 0)[0], scale)

    compare(program, 1)


def test_attributes_of_tensors_and_keys_of_dicts_are_followed():
    class Scaled(nn.Linear):
        def forward(self, x):
            x = x * 2 if self.flags.get("double") else x
            return x * sum(getattr(p, "scale", 1) for p in self.parameters()) * self.bias.sum()

    def program(device, wrap):
        torch.manual_seed(0)
        model, shift = Scaled(1, 1).to(device), torch.ones(1, device=device)
        model.flags, model.bias.scale, shift.times = {"double": True}, 2, 2
        step, x = wrap(lambda x: model(x) + shift * shift.times), batch(device, 0)[0]
        yield step(x)
        model.bias.scale = 5
        yield step(x)
        shift.times = 3
        yield step(x)
        model.flags["other"] = model.flags.pop("double")
        yield step(x), step(x)

    compare(program, 4)


def test_another_thread_may_draw_while_a_step_is_recorded():
    asked, drawn = threading.Event(), threading.Event()

    def draw():
        asked.wait(), random.random(), np.random.rand(), drawn.set()

    threading.Thread(target=draw).start()
    step = function(lambda x: asked.set() or (drawn.wait() and x + 1))
    assert step(torch.ones(1, device="outboard")).item() == 2


def test_a_step_that_is_recorded_again_and_again_says_why():
    model, x = nn.LeakyReLU(), torch.ones(1, device="outboard")
    step = function(model)

    def vary():
        for slope in range(25):
            model.negative_slope = slope / 100
            step(x)

    with pytest.warns(RuntimeWarning, match=r"`LeakyReLU\.negative_slope` keeps changing"):
        vary()
