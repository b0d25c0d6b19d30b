"""A recorded step's job that evaluates, keeps the best and stops early."""

import csv
import functools

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import outboard as ob
from outboard.torch import function, persist, use
from support.torch_loops import assert_same_weights, batch, classifier, train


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


def normalised(device):
    """Return a model that depends on its mode, and its optimizer."""
    model = nn.Sequential(nn.BatchNorm1d(6), classifier("cpu")[0]).to(device)
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


@pytest.mark.parametrize("starts_training", [True, False])
@pytest.mark.parametrize("evaluation_sets_mode", [True, False])
def test_the_step_and_the_evaluation_each_set_their_mode(
    named, starts_training, evaluation_sets_mode
):
    def make(device):
        (model, optimizer), (x, y) = normalised(device), batch(device, 0)
        other = batch(device, 1)[0]
        model.train(starts_training)

        def step():
            model.train()
            model[0].train(evaluation_sets_mode)
            return train(model, optimizer, x, y).detach()

        @torch.no_grad()
        def evaluate():
            if evaluation_sets_mode:
                model.eval()
            return model(other).square().mean()

        return model, step, evaluate

    (ours, step, evaluate), (theirs, their_step, their_evaluate) = make("outboard"), make("cpu")
    step, evaluate = function(step), function(evaluate)
    for _ in range(2):  # The second job finds recordings, and the mode that a plain call has left.
        history = step.start(steps=3, evaluate=evaluate).wait().history()
        found = [x.item() for entry in history for x in (entry.result, entry.evaluation)]
        found += [f().item() for f in (evaluate, step, step, evaluate)]
        calls = [their_step, their_evaluate] * 3 + [
            their_evaluate,
            *[their_step] * 2,
            their_evaluate,
        ]
        assert found == pytest.approx([f().item() for f in calls], rel=1e-3)
        assert [x.training for x in ours.modules()] == [x.training for x in theirs.modules()]
    assert_same_weights(ours, theirs)


def test_a_job_whose_steps_would_be_in_different_modes_is_refused(named):
    (model, optimizer), (x, y) = normalised("outboard"), batch("outboard", 0)
    step = function(lambda: train(model, optimizer, x, y))
    with pytest.raises(ob.TracingError, match=r"0\.training.*begin the step with model\.train"):
        step.start(steps=3, evaluate=lambda: model.eval()(x).sum())
    with pytest.raises(ob.TracingError, match="puts something else in"):
        function(lambda: (step(), model.eval())[0]).start(steps=3)
    assert model.training
    assert not named.jobs()


def test_a_job_has_the_same_curves_as_another_client_finds(named, tmp_path):
    model, optimizer = classifier("outboard")
    x, y = batch("outboard", 0)
    step = function(lambda: {"loss": train(model, optimizer, x, y), "all": x})
    job = step.start(steps=3, name="fit", evaluate=lambda: model(x).sum().cpu()).wait()
    tables = []
    for each in job, named.job("fit"):
        ob.export_curves(each, csv=(path := tmp_path / f"{len(tables)}.csv"))
        tables.append(list(csv.reader(path.read_text().splitlines())))
    assert tables[0] == tables[1]
    assert "train/loss" in str(tables[0])


def warm_up_then_cosine(optimizer):
    parts = [
        lr_scheduler.ConstantLR(optimizer, 0.1, 5),
        lr_scheduler.CosineAnnealingLR(optimizer, 25),
    ]
    return lr_scheduler.SequentialLR(optimizer, parts, [5])


@pytest.mark.parametrize(
    "schedule",
    [
        warm_up_then_cosine,
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=31),
        lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [3, 6, 20]),
    ],
)
def test_blobs_have_the_schedule_of_their_own_step(named, schedule):
    def make(device):
        model, optimizer = classifier(device)
        return {"model": model, "optimizer": optimizer, "scheduler": schedule(optimizer)}

    def step(things, x, y):
        train(things["model"], things["optimizer"], x, y), things["scheduler"].step()

    ours, count = make("outboard"), torch.zeros((), device="outboard")
    persist(named, count=count, **ours)
    options = {"evaluate": lambda: (count - 4).abs(), "keep_best": True, "patience": 3}
    job_step = function(lambda x, y: (step(ours, x, y), count.add_(1)))
    job_step.start(*batch("outboard", 0), steps=30, name="fit", **options)
    # The job that `start` gave never hears of the end, as if its process had gone.
    best = named.fork("best", checkpoint=named.job("fit").wait().best.checkpoint)
    for ws, done in (best, 4), (named, 7):
        ours, theirs = make("outboard"), make("cpu")
        assert persist(ws, **ours).steps == done
        for _ in range(done):
            step(theirs, *batch("cpu", 0))
        assert ours["scheduler"].state_dict() == theirs["scheduler"].state_dict()
        groups = [x["optimizer"].state_dict()["param_groups"] for x in (ours, theirs)]
        assert groups[0] == groups[1]
        step(ours, *batch("outboard", 1)), step(theirs, *batch("cpu", 1))
        assert_same_weights(ours["model"], theirs["model"])


def test_a_checkpoint_has_the_numbers_that_the_step_changes_itself(named):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = 1.0

        def get_extra_state(self):
            return self.scale

        def set_extra_state(self, state):
            self.scale = state

    (model, optimizer), counting = classifier("outboard"), Counting()
    count = torch.zeros((), device="outboard")
    persist(named, model=model, optimizer=optimizer, counting=counting, count=count)

    @function
    def step(x, y):
        train(model, optimizer, x * counting.scale, y), count.add_(1)
        optimizer.param_groups[0]["lr"] = optimizer.param_groups[0]["lr"] / 2
        counting.scale *= 3

    options = {"evaluate": lambda: (count - 2).abs(), "keep_best": True}
    job = step.start(*batch("outboard", 0), steps=9, **options).wait()
    assert counting.scale == 3**9
    named.restore(job.best.checkpoint)
    assert (optimizer.param_groups[0]["lr"], counting.scale) == (0.05 / 4, 9)


def test_a_job_that_resumes_from_its_best_checkpoint_leaves_the_scheduler_as_its_blobs(named):
    model, optimizer = classifier("outboard")
    scheduler = lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=10)
    (x, y), row = batch("outboard", 0), torch.zeros(1, dtype=torch.int64, device="outboard")
    persist(named, model=model, optimizer=optimizer, scheduler=scheduler, row=row)

    def step():
        train(model, optimizer, x[row], y[row]), scheduler.step(), row.add_(1)

    job = function(step).start(steps=8, evaluate=lambda: (row.sum() - 2).abs(), keep_best=True)
    with pytest.raises(ob.IndexOutOfRangeError, match="step 5"):
        job.wait()
    named.restore(job.best.checkpoint)
    assert scheduler.last_epoch == 2
    job.resume().wait()
    assert scheduler.last_epoch == row.item() == 5
    assert optimizer.param_groups[0]["lr"] == pytest.approx(scheduler.base_lrs[0] / 2)


def draws(job):
    return [x.item() for x in job.wait().results()]


def draw():
    return torch.rand((), dtype=torch.float64, device="outboard")


@pytest.mark.parametrize("disturb", [lambda: torch.manual_seed(0), lambda: draw().item()])
def test_what_the_program_seeds_or_draws_does_not_reach_a_job(named, disturb):
    torch.manual_seed(0)
    expected = [draw().item() for _ in range(6)]
    row = torch.zeros(1, dtype=torch.int64, device="outboard")
    persist(named, row=row)

    def step():
        return draw() + torch.zeros(3, device="outboard")[row.add_(1) - 1].sum()

    # The job fails half way, and so stands still while the program goes on.
    torch.manual_seed(0)
    with pytest.raises(ob.IndexOutOfRangeError, match="step 3"):
        (job := function(step).start(steps=6)).wait()
    disturb()
    row.zero_()
    assert draws(job.resume()) == expected


def test_jobs_that_are_seeded_alike_draw_alike_and_others_never_do(named):
    def start(seed=None):
        if seed is not None:
            torch.manual_seed(seed)
        return function(draw).start(steps=200)

    first, second, third, ours = start(0), start(0), start(), draw().item()
    assert draws(first) == draws(second)
    assert len({*draws(second), *draws(third), ours}) == 401


def test_the_program_goes_on_drawing_where_its_job_has_ended(named):
    torch.manual_seed(0)
    expected = [draw().item() for _ in range(6)]
    torch.manual_seed(0)
    halves = [draws(function(draw).start(steps=steps)) for steps in (2, 3)]
    assert [*halves[0], *halves[1], draw().item()] == expected
    assert not named.blobs()


def test_seeding_does_not_rewind_a_saved_function(named):
    torch.manual_seed(0)
    function(draw).save("draw")
    first = named.load_function("draw")()
    torch.manual_seed(0)
    assert named.load_function("draw")() != first
    assert draw().item() == first


def test_a_failed_job_resumes_with_its_schedule(named):
    def make(device):
        model, optimizer = classifier(device)
        scheduler = lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=10)
        (x, y), row = batch(device, 0), torch.zeros(1, dtype=torch.int64, device=device)

        def step():
            train(model, optimizer, x[row], y[row]), scheduler.step(), row.add_(1)

        return step, {"model": model, "optimizer": optimizer, "scheduler": scheduler, "row": row}

    (step, ours), (their_step, theirs) = make("outboard"), make("cpu")
    persist(named, **ours)
    with pytest.raises(ob.IndexOutOfRangeError, match="step 5"):
        (job := function(step).start(steps=8)).wait()
    assert ours["scheduler"].last_epoch == 5
    ours["row"].zero_()
    job.resume().wait()
    for _ in range(8):
        their_step(), theirs["row"].remainder_(5)
    assert_same_weights(ours["model"], theirs["model"])
    assert ours["scheduler"].state_dict() == theirs["scheduler"].state_dict()
    assert not [name for name in named.blobs() if name.startswith("jobs/")]
    persist(named, **(again := make("outboard")[1]))
    assert again["scheduler"].state_dict() == theirs["scheduler"].state_dict()
