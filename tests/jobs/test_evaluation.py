"""Evaluations, the best checkpoint and patience."""

import collections
import functools

import numpy as np
import pytest

import outboard as ob
from support.gpus import GpuServer
from support.jobs import FOREVER, counter, eventually

NAN = float("nan")
Scores = collections.namedtuple("Scores", "loss accuracy")


@pytest.fixture
def kept(team, request):
    """A workspace on a server that has a disk."""
    return team.connect("ada").workspace(request.node.name.replace("/", ""))


def scripted(ws, scores, **options):
    """Start a job whose evaluation after step k is `scores[k - 1]`."""
    step = counter(ws)
    evaluate = functools.partial(lambda table: table[ws["n"] - 1], np.array(scores, np.float32))
    return step.start(steps=len(scores), evaluate=evaluate, **options)


def names(ws):
    return [checkpoint.name for checkpoint in ws.checkpoints()]


def test_evaluations_join_the_history_and_leave_the_results_alone(ws):
    job = scripted(ws, -np.arange(1, 11), every=4, evaluate_every=3).wait()
    expected = [(3, -3), (4, None), (6, -6), (8, None), (9, -9), (10, -10)]
    assert [(x.step, x.evaluation) for x in job.history()] == expected
    assert [x.result for x in job.history(4)] == [6, 8, 9, 10]
    assert (job.results(), job.best, job.stopped_early) == ([4, 8, 10], None, False)


def test_evaluating_changes_nothing_in_training(ws):
    def noise():
        return ob.random.normal((3,)) + ob.random.uniform((3,), seed=1)

    def step():
        ws["w"] = ws["w"] + noise()
        return ws["w"]

    def outcome(**options):
        ws.seed(0)
        ws.feed("w", np.zeros(3, np.float32))
        return ws.function(step).start(steps=6, **options).wait().results()

    np.testing.assert_array_equal(outcome(evaluate=noise, evaluate_every=2), outcome())


def test_evaluate_may_have_arrays_and_eager_tensors_as_arguments(ws):
    @ws.function
    def evaluate(a, b, *, scale):
        return {"sum": (ws["n"] + a + b + enclosed) * scale}

    with ws:
        held, enclosed = ob.asarray([1.0, 2.0]), ob.asarray(100.0)
    bound = functools.partial(evaluate, held, np.float32([10, 20]), scale=2.0)
    (entry,) = counter(ws).start(steps=1, evaluate=bound).wait().history()
    assert entry.evaluation["sum"].tolist() == [224, 246]


@pytest.mark.parametrize(
    ("scores", "options", "best", "steps_done"),
    [
        ([3, 1, 2, 1, 4], {"keep_best": True}, 2, 5),
        ([3, 1, 5, 5, 4], {"keep_best": "max"}, 3, 5),
        ([NAN, 2, NAN, 3], {"keep_best": "min"}, 2, 4),
        ([5, 6, 4, 4, NAN, 0, 0], {"keep_best": True, "patience": 2}, 3, 5),
        ([1, 2, 3], {"keep_best": True, "patience": 2}, 1, 3),
        ([0, 5, 0, 6, 0, 7, 0, 1], {"keep_best": True, "patience": 2, "evaluate_every": 2}, 2, 6),
    ],
)
def test_the_best_is_kept_and_patience_runs_out(kept, scores, options, best, steps_done):
    job = scripted(kept, scores, every=100, **{"evaluate_every": 1} | options).wait()
    assert (job.status, job.steps_done, job.results()) == ("done", steps_done, [steps_done])
    assert job.stopped_early == (steps_done < len(scores))
    assert job.best == (best, scores[best - 1], *names(kept))
    kept.restore(job.best.checkpoint)
    assert kept.fetch("n") == best


@pytest.mark.parametrize(("patience", "steps_done"), [(2, 2), (None, 3)])
def test_a_job_that_has_only_nans_to_choose_from_fails(kept, patience, steps_done):
    job = scripted(kept, [NAN, NAN, NAN], keep_best="max", patience=patience)
    with pytest.raises(ob.CheckError, match="every evaluation was NaN"):
        job.wait()
    assert (job.status, job.steps_done, job.best, names(kept)) == ("failed", steps_done, None, [])


@pytest.mark.parametrize(
    ("nest", "key"),
    [
        (lambda *x: x, 1),
        (Scores, "accuracy"),
        (lambda a, b: {"n": 0, "a": (a, a), "b": b}, "b"),
        (lambda a, b: {"a": a, "b": b}, "eval/b"),
        (lambda a, b: {"b": a, "eval/b": b}, "eval/b"),
        (lambda a, b: {"valid": {"a": a, "b": b}}, "eval/valid/b"),
        (lambda a, b: {"valid": Scores(a, b)}, "valid/accuracy"),
        (lambda a, b: {"valid": (a, b)}, ("valid", 1)),
        (lambda a, b: b, "eval"),
    ],
)
def test_a_key_chooses_among_several_numbers(kept, nest, key):
    def evaluate():
        return nest(kept["n"], -abs(kept["n"] - 2))

    job = counter(kept).start(steps=4, evaluate=evaluate, keep_best=(key, "max")).wait()
    assert job.best[:2] == (2, 0)


def test_bad_options_are_refused_at_the_start(kept, team):
    count, other = counter(kept), team.connect("ada").workspace("other")

    def number():
        return kept["n"]

    def assigning_in_a_branch():
        return ob.cond(kept["n"] > 0, count, number)

    for options, message in [
        ({"name": ""}, "cannot be empty"),
        ({"name": 3}, "must be a str"),
        ({"evaluate": 3}, "must be a function"),
        ({"evaluate": count}, "assigns the blob 'n'"),
        ({"evaluate": assigning_in_a_branch}, "assigns the blob 'n'"),
        ({"evaluate": other.function(number)}, "own workspace"),
        ({"evaluate": lambda x: x}, "missing"),
        ({"evaluate_every": 2}, "needs evaluate="),
        ({"keep_best": True}, "needs evaluate="),
        ({"evaluate": number, "evaluate_every": 0}, "at least 1"),
        ({"evaluate": number, "patience": 2}, "needs keep_best="),
        ({"evaluate": number, "keep_best": True, "patience": 0}, "at least 1"),
        ({"evaluate": number, "keep_best": "loss"}, "must be True"),
        ({"evaluate": number, "keep_best": ("loss", "min")}, "the key is 'loss'"),
        (
            {"evaluate": lambda: (number(), number()), "keep_best": True},
            "'eval/0', 'eval/1'",
        ),
        ({"evaluate": lambda: None, "keep_best": True}, "no tensor"),
        ({"evaluate": lambda: number() + np.ones(2), "keep_best": True}, "a single number"),
    ]:
        with pytest.raises(ob.Error, match=message):
            count.start(steps=3, **options)
    assert (kept.jobs(), kept.fetch("n")) == ([], 0)


def test_keeping_the_best_needs_a_disk(ws):
    with pytest.raises(ob.StorageError, match="no data folder"):
        scripted(ws, [1], keep_best=True)


def test_a_failed_evaluation_fails_the_job_and_keeps_its_step(ws):
    job = counter(ws).start(steps=9, evaluate=lambda: ob.asarray([5, 6, 7])[ws["n"]])
    with pytest.raises(ob.IndexOutOfRangeError, match="the evaluation after step 3"):
        job.wait()
    assert [(x.result, x.evaluation) for x in job.history()] == [(1, 6), (2, 7), (3, None)]


def test_a_follower_gets_each_step_once_and_with_its_evaluation(ws):
    job, seen = scripted(ws, np.arange(1, 301)), []
    status = "running"
    while status == "running":
        status = job.status
        seen += [x.evaluation for x in job.history(len(seen))]
    assert seen == list(range(1, 301))


def test_training_goes_on_from_the_best_as_it_did(kept):
    kept.seed(0)
    kept.feed("w", np.ones(3, np.float32))
    optimizer = ob.optim.Adam(kept, ["w"], lr=0.1)

    @kept.function
    def step():
        optimizer.minimize((kept["w"] * ob.random.normal((3,))).sum() + kept["w"].sum())
        return kept["w"]

    job = step.start(steps=9, evaluate=lambda: abs(kept["w"].sum() - 2), keep_best=True).wait()
    results, best = job.results(), job.best
    assert 1 < best.step < 8
    fork = kept.fork("from the best", checkpoint=best.checkpoint)
    np.testing.assert_array_equal(fork.fetch("w"), results[best.step - 1])
    kept.restore(best.checkpoint)
    np.testing.assert_array_equal([step(), step()], results[best.step : best.step + 2])


def test_a_users_checkpoints_are_left_alone(kept):
    kept.feed("n", np.int64(-1))
    kept.checkpoint("fit-best-1"), kept.checkpoint("fit-best-2")
    first = scripted(kept, [2, 1, 3], name="fit", keep_best=True).wait()
    again = scripted(kept, [2, 1, 3], name="fit", keep_best=True).wait()
    assert names(kept) == ["fit-best-1", "fit-best-2", first.best.checkpoint, again.best.checkpoint]
    kept.restore("fit-best-2")
    assert kept.fetch("n") == -1

    kept.checkpoint(first.best.checkpoint, replace=True)
    best = kept.job(first.id).best
    assert best == (2, 1, None)
    with pytest.raises(ob.InvalidArgumentError, match="deleted or replaced"):
        kept.fork("not from the best", checkpoint=best.checkpoint)
    again.delete()
    assert again.best.checkpoint in names(kept)


def test_a_job_goes_on_if_its_checkpoint_is_deleted(kept):
    step = counter(kept)
    kept.feed("score", np.float32(2))
    options = {"evaluate": lambda: kept["score"], "evaluate_every": 20, "keep_best": True}
    job = step.start(steps=10**6, every=10**6, **options)
    kept.delete_checkpoint(eventually(lambda: job.best).checkpoint)
    assert job.best == (20, 2, None)
    kept.feed("score", np.float32(1))
    eventually(lambda: job.best.value == 1)
    job.cancel()
    assert names(kept) == [job.best.checkpoint]


def test_a_data_set_is_written_once(kept, team):
    def large_files():
        files = team.data.glob("workspaces/*/*.safetensors")
        return {file.name for file in files if file.stat().st_size > 10**6}

    kept.feed("data", np.arange(10**6))
    kept.save()
    before = large_files()
    assert scripted(kept, [3, 2, 1], keep_best=True).wait().best.step == 3
    assert large_files() == before


def test_evaluations_count_against_the_quota(team):
    team.token("cy", memory_quota=10**6)
    ws = team.connect("cy").workspace("small")
    with pytest.raises(ob.QuotaError, match="1,000,000,000 evaluations"):
        counter(ws).start(evaluate=lambda: ws["n"], evaluate_every=1000, **FOREVER)


def test_a_job_waits_for_room_for_its_checkpoint(team):
    team.token("di", disk_quota=10**6)
    ws, other = map(team.connect("di").workspace, ("small", "other"))
    ws.feed("data", np.zeros(300_000, np.uint8)), other.feed("data", np.zeros(500_000, np.uint8))
    job = scripted(ws, [1, 2], keep_best=True)
    assert "checkpoint" in eventually(lambda: job.waiting)
    assert (job.steps_done, job.best, job.history(), names(ws)) == (1, None, [], [])
    other.delete("data")
    assert [x.evaluation for x in job.wait().history()] == [1, 2]
    assert job.best == (1, 1, *names(ws))


def test_on_a_gpu_with_another_workspaces_data(tmp_path):
    with GpuServer(tmp_path / "data") as server:
        data, ws = map(server.connect("ada").workspace, ("data", "fit"))
        data.feed("scores", np.float32([3, 1, 2, 2, 0]))
        options = {"keep_best": True, "patience": 2}
        job = counter(ws).start(steps=5, evaluate=lambda: data["scores"][ws["n"] - 1], **options)
        assert (job.wait().steps_done, job.best[:2]) == (4, (2, 1))
        ws.restore(job.best.checkpoint)
        assert ws.fetch("n") == 2
