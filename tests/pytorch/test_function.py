"""Calls of `outboard.torch.function`, against the same steps in eager PyTorch on the CPU."""

import copy
import dataclasses
import functools
import gc
import json
import math
import weakref
from collections import UserDict
from unittest import mock

import pytest
import torch
from torch import nn, optim
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

import outboard as ob
from outboard._src.transport.remote_graph import RemoteGraph
from outboard.torch import function
from support import servers, torch_models
from support.torch_functions import compare, snapshot
from support.torch_loops import assert_same_weights, batch, classifier, counting, train


def grads(model):
    return [p.grad for p in model.parameters()]


@pytest.mark.parametrize("task", [torch_models.lstm_tagger, torch_models.llama])
def test_a_model_has_the_losses_of_the_cpu(task):
    task = task()
    expected = torch_models.losses(task, "cpu")
    assert torch_models.losses(task, "outboard", function) == pytest.approx(expected, rel=1e-3)


def test_a_warm_call_is_one_round_trip_of_the_first_calls_graph():
    model, optimizer = classifier("outboard")
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20)
    step = function(functools.partial(train, model, optimizer))
    step(*batch("outboard", 0))
    with counting() as counts:
        for number in range(10):
            scheduler.step()
            assert step(*batch("outboard", number)).item() > 0
    assert counts == {"steps": 10}


def test_new_shapes_share_a_graph():
    model, optimizer = classifier("outboard")
    theirs = classifier("cpu")
    step = function(functools.partial(train, model, optimizer))
    for size in range(2, 9):
        with counting() as counts:
            step(*batch("outboard", 0, size))
        assert size < 4 or not counts["graphs"]
        train(*theirs, *batch("cpu", 0, size))
    assert_same_weights(model, theirs[0])


class Signum(optim.Optimizer):
    """It counts in Python, makes its state lazily, and rebinds that."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "beta": 0.9})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                if not (state := self.state[p]):
                    state.update(count=0, mean=torch.zeros_like(p))
                state["count"] += 1
                state["mean"] = group["beta"] * state["mean"] + p.grad
                p.add_(state["mean"].tanh(), alpha=-group["lr"] / math.sqrt(state["count"]))


OPTIMIZERS = {
    "SGD": (optim.SGD, 1),
    "momentum": (functools.partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1), 1),
    "dampening": (functools.partial(optim.SGD, momentum=0.9, dampening=0.5), 2),
    "Adam": (functools.partial(optim.Adam, amsgrad=True, foreach=True), 1),
    "fused": (functools.partial(optim.AdamW, fused=True), 1),
    "Adadelta": (optim.Adadelta, 1),
    "Adafactor": (optim.Adafactor, 1),
    "Adagrad": (functools.partial(optim.Adagrad, lr_decay=0.1), 1),
    "Adamax": (optim.Adamax, 1),
    "ASGD": (optim.ASGD, 1),
    "NAdam": (optim.NAdam, 1),
    "RAdam": (optim.RAdam, 2),
    "RMSprop": (functools.partial(optim.RMSprop, momentum=0.5, centered=True), 1),
    "Rprop": (optim.Rprop, 1),
    "custom": (Signum, 2),
}


@pytest.mark.parametrize(("kind", "recordings"), OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_an_optimizer_follows_its_changing_settings(kind, recordings):
    def program(device, wrap):
        model, optimizer = classifier(device, kind)
        step, (group,) = wrap(functools.partial(train, model, optimizer)), optimizer.param_groups
        for number in range(8):
            yield step(*batch(device, number)), list(model.parameters())
            group["lr"] *= 0.8
            if "betas" in group:
                group["betas"] = (0.95 * group["betas"][0], group["betas"][1])
        yield optimizer.state_dict()["state"]

    compare(program, recordings)


def test_direct_steps_and_state_dicts_mix_with_calls():
    def program(device, wrap):
        model, optimizer = classifier(device)
        step = wrap(direct := functools.partial(train, model, optimizer))
        for number, run in enumerate([step, direct, direct, direct, step, direct, step, step]):
            with counting() as counts:
                yield run(*batch(device, number))
            assert number not in (2, 3) or counts["steps"] <= 2
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        yield step(*batch(device, 0)), step(*batch(device, 1)), optimizer.state_dict()["state"]

    compare(program, 2)


SCHEDULERS = {
    "cosine": lambda x: lr_scheduler.CosineAnnealingWarmRestarts(x, 3),
    "cycle": lambda x: lr_scheduler.OneCycleLR(x, 0.1, total_steps=10),
    "plateau": lambda x: lr_scheduler.ReduceLROnPlateau(x, patience=0),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_steps_within_the_step(name):
    def program(device, wrap):
        model, optimizer = classifier(device)
        scheduler = SCHEDULERS[name](optimizer)

        @wrap
        def step(x, y):
            loss = train(model, optimizer, x, y).item()
            rates = optimizer.param_groups[0]["lr"], scheduler.get_last_lr()
            scheduler.step(*[loss] * (name == "plateau"))
            optimizer.zero_grad()
            return loss, rates

        for number in range(7):
            yield step(*batch(device, number)), optimizer.param_groups[0]["lr"]

    compare(program, 1)


def test_a_float_argument_sets_the_rate_and_chooses_a_branch():
    def program(device, wrap):
        model, optimizer = classifier(device)

        @wrap
        def step(x, y, rate):
            for group in optimizer.param_groups:
                group["lr"] = rate / 2
            return train(model, optimizer, x * (1 - rate) if rate > 0.25 else x + rate, y)

        for number, rate in enumerate([0.1, 0.2, 0.3, 0.4, 0.05]):
            yield step(*batch(device, number), rate=rate), optimizer.param_groups[0]["lr"]

    compare(program, 2)


@pytest.mark.parametrize(
    ("zeroing", "recordings"),
    [("first", 1), ("last", 1), ("never", 2), ("in place", 2), ("out", 2)],
)
def test_gradients_are_left_as_eager_pytorch_leaves_them(zeroing, recordings):
    def program(device, wrap):
        model, optimizer = classifier(device)

        @wrap
        def step(x, y):
            if zeroing in ("first", "in place"):
                model.zero_grad(set_to_none=zeroing == "first")
            functional.cross_entropy(model(x), y).backward()
            if zeroing != "out":
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
            if zeroing == "last":
                optimizer.zero_grad()

        for number in range(6):
            earlier = grads(model)
            step(*batch(device, number))
            yield grads(model), earlier, list(model.parameters())
            if zeroing == "out" and number % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()

    compare(program, recordings)


@dataclasses.dataclass
class Pair:
    x: torch.Tensor
    y: torch.Tensor


def test_arguments_and_results_are_trees():
    def program(device, wrap):
        @wrap
        def step(pair, items, *, times, name):
            total = pair.x.sum() + items.pop("extra").to(device).float().sum()
            count = (pair.y > 0).sum().item()
            return {name: [total * times, None], "share": count / len(pair.y), "count": count}

        for number in range(4):
            items = UserDict(extra=torch.arange(3) * number, other=1)
            yield step(Pair(*batch(device, number)), items, times=3, name="total"), dict(items)

    compare(program, 1)


def test_a_transformers_model_takes_an_encoding_and_gives_its_own_output():
    transformers, task = pytest.importorskip("transformers"), torch_models.gpt2()
    model = copy.deepcopy(task.model).to("outboard")
    forward = function(lambda encoding: model(**encoding.to("outboard")))
    for _ in range(2):
        ids, mask = task.batch()
        expected = task.model(ids, attention_mask=mask)
        with torch.no_grad():
            output = forward(transformers.BatchEncoding({"input_ids": ids, "attention_mask": mask}))
        assert type(output) is type(expected)
        keys = [x.past_key_values.layers[1].keys for x in (output, expected)]
        torch.testing.assert_close(*snapshot(keys), atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(output.logits.cpu(), expected.logits, atol=1e-4, rtol=1e-4)


def test_cpu_tensors_stay_on_the_cpu_until_they_are_moved():
    def program(device, wrap):
        mean = torch.full([6], 0.5)

        @wrap
        def step(x, y):
            centered = x - mean
            moved = centered.to(device).square()
            y += 1
            return moved, moved.sum(1).cpu() + 1, centered.is_cpu, centered

        for number in range(3):
            x, y = batch("cpu", number)
            results = step(x, y)
            assert results[0].device.type == device
            assert type(results[1]) is torch.Tensor
            yield results, y

    compare(program, 1)
    with pytest.raises(RuntimeError, match="same device"):
        function(torch.add)(torch.ones(2), torch.ones(2, device="outboard"))


def test_writes_and_gradients_reach_the_arguments():
    def program(device, wrap):
        @wrap
        def step(total, x):
            x.square().sum().backward()
            total.add_(x.detach()[0])

        totals, x = torch.zeros(3, 6).to(device), batch(device, 0)[0].requires_grad_()
        for row in (0, 2, 0):
            step(totals[row], x)
            yield totals, x.grad

    compare(program, 2)


def test_a_tensor_that_is_read_as_a_truth_or_an_int_chooses_among_recordings():
    def program(device, wrap):
        total = torch.zeros(2).to(device)

        @wrap
        def step(mask):
            total.add_(1)
            if mask.all():
                return total * 2
            return torch.arange(4.0, device=device)[: int(mask.sum())]

        for mask in [[1, 1], [1, 0], [0, 1], [1, 1], [0, 0], [1, 0]]:
            yield step(torch.tensor(mask).to(device)), total

    compare(program, 3)


def test_a_step_that_returns_only_what_it_has_read_is_checked_too():
    is_positive = function(lambda x: bool(x.sum() > 0))
    ones = torch.ones(2, device="outboard")
    assert [is_positive(ones * sign) for sign in (1, -1, 1)] == [True, False, True]


def test_packed_sequences_take_their_lengths_from_an_argument():
    def program(device, wrap):
        torch.manual_seed(0)
        lstm = nn.LSTM(6, 4).to(device)
        last = wrap(lambda x, n: lstm(nn.utils.rnn.pack_padded_sequence(x, n.cpu()))[1][0])
        for lengths in ([5, 2], [4, 4], [5, 2]):
            yield last(batch(device, 0, 10)[0].view(5, 2, 6), torch.tensor(lengths).to(device))

    compare(program, 2)


def test_random_numbers_are_those_of_the_direct_path():
    def step(x):
        return checkpoint(functional.dropout, x, use_reentrant=False) + torch.rand_like(x)

    x, draws = torch.ones(16, device="outboard"), []
    for run in (step, function(step)):
        torch.manual_seed(3)
        draws.append([run(x).tolist() for _ in range(3)])
    assert draws[0] == draws[1]
    assert draws[0][0] != draws[0][1]


def test_methods_nest_and_end_with_their_instances():
    class Scaled(nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.scale = nn.Parameter(torch.tensor(scale))

        @function
        def forward(self, x):
            return x * self.scale

    double, triple = Scaled(2.0).to("outboard"), Scaled(3.0).to("outboard")
    x = torch.ones(1, device="outboard")
    assert [double(x).item(), triple(x).item(), double(x).item()] == [2, 3, 2]
    function(lambda x, inner: inner(x).sum().backward())(x, triple)
    assert triple.scale.grad.item() == 1
    storages = [weakref.ref(each.scale._storage) for each in (double, triple)]
    del double, triple
    gc.collect()
    gc.collect()
    assert [storage() for storage in storages] == [None, None]


def test_autocast_and_grad_mode_have_recordings_of_their_own():
    model, (x, _) = classifier("outboard")[0], batch("outboard", 0)
    forward = function(model)
    for _ in range(2):
        with torch.autocast("outboard", torch.bfloat16):
            assert model(x).dtype == forward(x).dtype == torch.bfloat16
        with torch.no_grad():
            assert not forward(x).requires_grad
        with torch.inference_mode():
            torch.testing.assert_close(forward(x).cpu(), model(x).cpu())
    with pytest.raises(ob.TracingError, match="call backward within the step"):
        (forward(x) + model(x)).sum().backward()


def test_a_failed_call_changes_nothing_and_names_the_line():
    model, optimizer = classifier("outboard")
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)

    @function
    def step(x, y):
        train(model, optimizer, x, y)
        scheduler.step()

    def state():
        return snapshot([model.state_dict(), optimizer.state_dict()["state"], grads(model)])

    x, y = batch("outboard", 0)
    step(x, y)
    before = state()
    with pytest.raises(ob.IndexOutOfRangeError, match=r"torch_loops\.py:\d+"):
        step(x, y + 7)
    torch.testing.assert_close(state(), before, atol=0, rtol=0)
    assert scheduler.last_epoch == 1


def test_a_call_that_is_interrupted_before_it_is_sent_never_runs():
    total = torch.zeros(1, device="outboard")
    step = function(lambda: total.add_(1))
    step()
    with (
        mock.patch.object(RemoteGraph, "run", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        step()
    assert total.item() == 1


def test_a_call_beside_an_operator_that_fails_is_whole():
    (model, optimizer), (x, y) = classifier("outboard"), batch("outboard", 0)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    step = function(lambda: (train(model, optimizer, x, y), scheduler.step()))
    step()
    _kept = x[y + 9]
    with pytest.raises(IndexError, match="took effect"):
        step()
    assert optimizer.state[model[0].weight]["step"].item() == scheduler.last_epoch == 2


def test_a_warm_call_is_one_cuda_graph_launch(tmp_path):
    code = """
from support.torch_loops import *
from outboard._src.transport.remote_graph import RemoteGraph
from outboard.torch import function
(model, optimizer), theirs = classifier("outboard"), classifier("cpu")
step = function(lambda x, y: train(model, optimizer, x, y) if (y >= 0).all() else None)
for number in range(40):
    for each in (optimizer, theirs[1]):
        each.param_groups[0]["lr"] *= 0.9
    step(*batch("outboard", number)).item(), train(*theirs, *batch("cpu", number))
assert_same_weights(model, theirs[0])
"""
    with servers.scripted(servers.COUNTING_GPU, tmp_path / "counts") as server:
        servers.run_python(code, env=server.environment, cwd=servers.TESTS)
    counts = json.loads((tmp_path / "counts").read_text())
    assert counts["captures"] <= 2
    assert 34 <= counts["graph launches"] <= 40
    assert counts["launches"] < 250  # All of these are in the first few calls.
