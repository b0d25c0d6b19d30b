"""A recorded step's job that evaluates, keeps the best and stops early."""

import functools

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import outboard as ob
from outboard.torch import function, persist, use
from support.torch_loops import batch, classifier, train


@pytest.fixture
def named(box, tmp_path):
    with ob.embedded(data=tmp_path, device="cpu") as client:
        use(ws := client.workspace("fit"))
        yield ws
        use(box)


def test_evaluating_is_as_on_the_cpu_and_leaves_the_generator_alone(named):
    def run(device, evaluates=True):
        model, optimizer = classifier(device)

        def step(x, y, scale):
            return train(model, optimizer, x * scale, y).detach(), torch.rand((), device=device)

        @torch.no_grad()
        def evaluate(x, y):
            model.eval()
            loss = nn.functional.cross_entropy(model(x), y)
            model.train()
            return {"loss": loss, "noise": torch.rand((), device=device)}

        evaluate = functools.partial(
            function(evaluate) if device != "cpu" else evaluate, *batch(device, 1)
        )
        if device == "cpu":
            return [(step(*batch(device, 0), 0.5), evaluate())[1]["loss"].item() for _ in range(4)]
        options = {"evaluate": evaluate, "evaluate_every": 2} if evaluates else {}
        return function(step).start(*batch(device, 0), 0.5, steps=4, name="fit", **options).wait()

    job = run("outboard")
    evaluations = [x.evaluation and x.evaluation["loss"].item() for x in job.history()]
    assert evaluations[::2] == [None, None]
    assert evaluations[1::2] == pytest.approx(run("cpu")[1::2], rel=1e-3)
    draws = [x.result[1].item() for x in job.history()]
    assert draws == [draw.item() for _, draw in run("outboard", evaluates=False).results()]
    assert (job.name, job.arguments["scale"], job.arguments["x"].shape) == ("fit", 0.5, (5, 6))


def test_an_evaluation_that_writes_or_follows_python_is_refused(named):
    model, optimizer = classifier("outboard")
    scheduler, norm = lr_scheduler.StepLR(optimizer, 1), nn.BatchNorm1d(6).to("outboard")
    x, y = batch("outboard", 0)
    step = function(lambda: (train(model, optimizer, x, y), scheduler.step()))
    with pytest.raises(ob.InvalidArgumentError, match="assigns the blob"):
        step.start(steps=3, evaluate=lambda: norm(x).sum())
    with pytest.raises(ob.TracingError, match="number that the step changes"):
        step.start(steps=3, evaluate=lambda: x.sum() * optimizer.param_groups[0]["lr"])
    assert (named.jobs(), scheduler.last_epoch) == ([], 0)
    assert not [name for name in named.blobs() if name.startswith("jobs/")]


def test_a_scheduler_ends_where_an_early_stop_did(named):
    model, optimizer = classifier("outboard")
    scheduler = lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=100)
    count = torch.zeros((), device="outboard")
    kept = persist(named, model=model, optimizer=optimizer, scheduler=scheduler, count=count)

    @function
    def step(x, y):
        train(model, optimizer, x, y), scheduler.step(), count.add_(1)

    options = {"evaluate": lambda: (count - 4).abs(), "keep_best": True, "patience": 3}
    job = step.start(*batch("outboard", 0), steps=100, **options).wait()
    assert (job.stopped_early, job.best.step) == (True, 4)
    assert kept.steps == scheduler.last_epoch == job.steps_done == 7
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.05 * 0.93)
