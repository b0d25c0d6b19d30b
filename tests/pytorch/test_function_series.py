"""A recorded step's `map`, jobs, saved functions and profiles."""

import functools

import pytest
import torch
from torch.optim import lr_scheduler

import outboard as ob
from outboard.torch import function, persist, use
from support import servers
from support.torch_loops import assert_same_weights, batch, classifier, counting, train


class Trainer:
    def __init__(self, device, schedules=True):
        self.model, self.optimizer = classifier(device)
        self.scheduler = lr_scheduler.OneCycleLR(self.optimizer, 0.1, total_steps=200)
        self.schedules = schedules
        self.run = function(self.step) if device == "outboard" else self.step

    def step(self, x, y):
        loss = train(self.model, self.optimizer, x if (y > 0).any() else -x, y)
        if self.schedules:
            self.scheduler.step()
        return {"loss": loss.detach()}

    def assert_like(self, other):
        assert_same_weights(self.model, other.model)
        assert self.scheduler.state_dict() == other.scheduler.state_dict()
        assert self.counts() == other.counts()

    def counts(self):
        return [float(state["step"]) for state in self.optimizer.state.values()]


def losses(results):
    return pytest.approx([result["loss"].item() for result in results], rel=1e-3)


def batches(device, count, odd=()):
    for number in range(count):
        x, y = batch(device, number)
        yield x, (y * 0 if number in odd else y.clamp(min=1))


@pytest.fixture
def named(ws, box):
    use(ws)
    yield ws
    use(box)


@pytest.mark.parametrize("source", ["cpu", "outboard"])
@pytest.mark.parametrize("odd", [(), (7, 8, 20)], ids=["alike", "branching"])
def test_map_runs_ahead_and_gives_what_a_loop_does(source, odd):
    ours, theirs = Trainer("outboard"), Trainer("cpu")
    step = function(lambda x, y: ours.step(x.to("outboard"), y.to("outboard")))
    given = [[x.to(source) for x in pair] for pair in batches("cpu", 50, odd)]
    with counting() as counts:
        results = [result["loss"].item() for result in step.map(given)]
    assert odd or counts["steps"] < 10
    assert results == losses(theirs.run(*pair) for pair in batches("cpu", 50, odd))
    ours.assert_like(theirs)
    torch.testing.assert_close(ours.model[0].weight.grad.cpu(), theirs.model[0].weight.grad)


class Delay(torch.nn.Module):
    def forward(self, x):
        earlier, self.last = getattr(self, "last", x), x
        self.total, self.count = getattr(self, "total", 0) + x, getattr(self, "count", 0) + 1
        return earlier + self.total / self.count


def test_map_follows_what_a_module_rebinds():
    ours, theirs = function(Delay()), Delay()
    given = [torch.full([1], float(number)) for number in range(12)]
    results = [x.item() for x in ours.map(x.to("outboard") for x in given)]
    assert results == pytest.approx([theirs(x).item() for x in given])


@pytest.mark.filterwarnings("error:persist")
def test_map_assigns_the_blobs_of_persisted_state(named):
    ours, theirs = Trainer("outboard", schedules=False), Trainer("cpu", schedules=False)
    state = persist(named, model=ours.model, optimizer=ours.optimizer)
    given = ([x.to("outboard") for x in pair] for pair in batches("cpu", 30))
    with counting() as counts:
        results = [result["loss"].item() for result in ours.run.map(given)]
    assert counts["steps"] < 10
    assert results == losses(theirs.run(*pair) for pair in batches("cpu", 30))
    assert state.steps == 30
    ours.assert_like(theirs)


@pytest.mark.parametrize("look", [torch.Tensor.item, torch.clone], ids=["read", "recorded"])
def test_a_loop_over_map_sees_the_state_of_its_step_or_an_error(look):
    total = torch.zeros((), device="outboard")
    step, ones = function(lambda x: total.add_(x) * 2), [torch.ones(())] * 60
    assert [float(x) for x in [look(total) for _ in step.map(ones[:9])]] == list(range(1, 10))
    with step.map(ones) as steps:
        assert [next(steps).item() for _ in range(5)] == [20, 22, 24, 26, 28]
        with pytest.raises(ob.TracingError, match="run ahead of their loop"):
            look(total)
    assert float(look(total)) == 9 + steps.committed


def test_a_loop_that_uses_only_results_lets_map_run_ahead():
    total, seen = torch.zeros(2, device="outboard"), []
    with counting() as counts:
        for result in function(lambda x: total.add_(x) * 2).map([torch.ones(())] * 40):
            seen.append(result.tolist())
    assert counts["steps"] < 10
    assert seen == [[2 * k] * 2 for k in range(1, 41)]


def test_a_map_that_is_left_says_how_far_it_came():
    ours, theirs = Trainer("outboard"), Trainer("cpu")
    with ours.run.map(batches("outboard", 150)) as steps:
        for _ in range(5):
            next(steps)
    assert 5 <= steps.committed < 150
    for pair in batches("cpu", steps.committed):
        theirs.run(*pair)
    ours.assert_like(theirs)


def test_a_map_that_fails_keeps_the_steps_before():
    ours, theirs = Trainer("outboard"), Trainer("cpu")
    given = list(batches("cpu", 20))
    given[9][1][0] = 99
    steps = ours.run.map([x.to("outboard") for x in pair] for pair in given)
    with pytest.raises(ob.IndexOutOfRangeError, match=r"^step 9: \w+ at torch_loops\.py"):
        list(steps)
    assert steps.committed == 9
    for pair in given[:9]:
        theirs.run(*pair)
    ours.assert_like(theirs)


def test_map_follows_a_scheduler_that_steps_outside():
    ours, theirs = Trainer("outboard", schedules=False), Trainer("cpu")

    def scheduled():
        for pair in batches("outboard", 12, odd=[5]):
            yield pair
            ours.scheduler.step()

    list(ours.run.map(scheduled()))
    for _ in ours.run.map(batches("outboard", 6)):
        ours.scheduler.step()
    for pair in [*batches("cpu", 12, odd=[5]), *batches("cpu", 6)]:
        theirs.run(*pair)
    ours.assert_like(theirs)

    steps = ours.run.map(batches("outboard", 9))
    next(steps), next(steps), ours.scheduler.step()
    with pytest.raises(ob.TracingError, match="later steps have been sent"):
        next(steps)


@pytest.mark.parametrize("persists", [False, True])
def test_a_job_trains_the_model_and_calls_go_on_from_there(named, persists):
    ours, theirs = Trainer("outboard"), Trainer("cpu")
    if persists:
        persist(named, model=ours.model, optimizer=ours.optimizer, scheduler=ours.scheduler)
    (x, y), pair = next(batches("outboard", 1)), next(batches("cpu", 1))
    job = ours.run.start(x, y, steps=12, every=4).wait()
    expected = [theirs.run(*pair) for _ in range(12)]
    assert [result["loss"].item() for result in job.results()] == losses(expected[3::4])
    ours.assert_like(theirs)
    assert ("model/0.weight" if persists else "step/0.weight") in named
    assert [ours.run(x, y)["loss"].item()] == losses([theirs.run(*pair)])
    if persists:
        ours.run.start(x, y, steps=3).wait()
        ours, _ = Trainer("outboard"), [theirs.run(*pair) for _ in range(3)]
        assert persist(named, model=ours.model, optimizer=ours.optimizer, scheduler=ours.scheduler)
    ours.assert_like(theirs)


@pytest.mark.parametrize("ends_by", ["failure", "cancel"])
def test_a_job_that_ends_early_leaves_the_scheduler_at_its_last_step(named, ends_by):
    def make():
        model, optimizer = classifier("outboard")
        scheduler = lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=5000)
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    state = persist(named, **(things := make()))
    model, optimizer, scheduler = things.values()
    index, rate = torch.zeros(1, dtype=torch.int64, device="outboard"), scheduler.get_last_lr()[0]

    @function
    def step(x, y):
        train(model, optimizer, x[index], y[index]), scheduler.step()
        index.add_(int(ends_by == "failure"))

    job = step.start(*batch("outboard", 0, 6), steps=5000)
    if ends_by == "cancel":
        job.cancel()
    else:
        with pytest.raises(ob.IndexOutOfRangeError, match="step 6"):
            job.wait()
    assert state.steps == scheduler.last_epoch == job.steps_done < 5000
    assert optimizer.param_groups[0]["lr"] == pytest.approx(rate * (1 - job.steps_done / 5000))
    job.delete()
    assert not [name for name in named.blobs() if name.startswith("jobs/")]
    persist(named, **(again := make()))
    assert again["scheduler"].last_epoch == job.steps_done


def test_a_client_without_pytorch_calls_a_saved_step(named, server):
    (model, optimizer), theirs = classifier("outboard"), classifier("cpu")
    step = function(lambda x, y, scale: train(model, optimizer, x * scale, y))
    step.save("train", *batch("outboard", 0), scale=1.0)
    assert_same_weights(model, theirs[0])
    x, y = batch("cpu", 1)
    code = f"""
import sys, numpy as np, outboard as ob
step = ob.connect().workspace({named.name!r}).load_function("train")
for scale in (0.5, 0.1, 2.0):
    print(step(np.float32({x.tolist()}), np.array({y.tolist()}), scale))
assert "torch" not in sys.modules
"""
    printed = servers.run_python(code, env=server.environment).split()
    expected = [train(*theirs, x * scale, y).item() for scale in (0.5, 0.1, 2.0)]
    assert list(map(float, printed)) == pytest.approx(expected, rel=1e-4)
    step(*batch("outboard", 2), scale=1.0), train(*theirs, *batch("cpu", 2))
    assert_same_weights(model, theirs[0])


def test_what_needs_python_is_neither_saved_nor_started(named):
    with pytest.raises(ob.TracingError, match="scheduler"):
        Trainer("outboard").run.save("train", *batch("outboard", 0))
    with pytest.raises(ob.TracingError, match="writes to an argument"):
        function(torch.relu_).start(torch.ones(1, device="outboard"), steps=2)
    with pytest.raises(ob.TracingError, match="as a branch does"):
        function(lambda x, a: x if a > 0 else -x).save("f", torch.ones(1, device="outboard"), 1.0)
    assert not named.blobs()


def test_a_job_in_the_private_workspace_warns_of_its_end(server):
    code = """
import warnings, torch, outboard.torch
total = torch.zeros(1, device="outboard")
with warnings.catch_warnings(record=True) as caught:
    outboard.torch.function(lambda: total.add_(2)).start(steps=3).wait()
print(total.item(), caught[0].message)
"""
    printed = servers.run_python(code, env=server.environment)
    assert printed.startswith("6.0")
    assert "ends with this process" in printed


def test_a_profile_has_the_users_lines_and_changes_nothing():
    (model, optimizer), theirs = classifier("outboard"), classifier("cpu")
    step = function(functools.partial(train, model, optimizer))
    profile = step.profile(*batch("outboard", 0))
    assert profile.trace_seconds > 0
    assert any(row.source.startswith("torch_loops.py:") for row in profile.rows())
    assert_same_weights(model, theirs[0])
    step(*batch("outboard", 0)), train(*theirs, *batch("cpu", 0))
    assert_same_weights(model, theirs[0])
