"""A job's name, its arguments and its history."""

import collections
import multiprocessing
import time

import numpy as np
import pytest

import outboard as ob
from outboard_protocol.v1.jobs_pb2 import Job
from outboard_server.service.jobs.results import ResultLog, entries_after
from support.jobs import FOREVER, counter


def test_history_has_each_kept_step_with_its_time(ws):
    before = time.time()
    job = counter(ws).start(steps=10, every=4).wait()
    history = job.history()
    assert [(x.step, x.result, x.evaluation) for x in history] == [(k, k, None) for k in (4, 8, 10)]
    times = [before, *(x.time for x in history), time.time()]
    assert times == sorted(times)
    for since in range(12):
        assert job.history(since) == [x for x in history if x.step > since]
    with pytest.raises(ob.InvalidArgumentError, match="since"):
        job.history(-1)


def test_only_new_entries_travel(ws):
    count = counter(ws)
    wide = ws.function(lambda: count() + np.arange(50_000))  # Entries straddle the log's pages.
    job = wide.start(steps=12, evaluate=lambda: ws["n"], evaluate_every=3).wait()
    for since in range(2, 13):
        assert [x.result[-1] - 49_999 for x in job.history(since)] == list(range(since + 1, 13))
        assert job._history(since).header.nbytes // 400_000 == 12 - since


def test_entries_without_a_step_are_followed_by_ones_with():
    """This is the log of a job that began under stored format 1."""
    log, job = ResultLog([]), Job()
    log._write(np.zeros(8, np.uint8))  # two entries without outputs
    sizes = []
    for job.steps_done in (3, 4):
        sizes.append(log.append(job, []))
    sent = [sum(x.nbytes for x in entries_after(since, job, log.pages)) for since in range(5)]
    assert sent == [8 + sum(sizes)] * 3 + [sizes[1], 0]


def test_arguments_stay_after_the_end(ws):
    def step(rate, x, kind, *, settings, note):
        return x * rate

    settings = {"layers": 2, "decay": np.float32(0.5), "on": (True, None)}
    start = ws.function(step).start
    job = start(
        0.1, np.ones((2, 3)), np.float16, settings=settings, note="x" * 9999, steps=1
    ).wait()
    assert ws.job(job.id).arguments == {
        "rate": 0.1,
        "x": (np.float64, (2, 3)),
        "kind": "float16",
        "settings": settings,
        "note": "x" * 60 + "...",
    }


def test_defaults_are_among_the_arguments(ws):
    def step(rate=0.1, decay=0.01, *, betas=(0.9, None), mask=np.ones(3), ws=ws):  # noqa: B008
        return ob.asarray(rate)

    assert ws.function(step).start(0.5, steps=1).arguments == {
        "rate": 0.5,
        "decay": 0.01,
        "betas": (0.9, None),
        "mask": (np.float64, (3,)),
        "ws": "<Workspace>",
    }


def test_a_default_that_cannot_be_rebuilt_is_shown_by_its_type(ws):
    class Size(tuple):
        def __new__(cls, height, width):
            return super().__new__(cls, (height, width))

    size = Size(2, 3)
    step = ws.function(lambda size=size: ob.zeros(size))
    assert step.start(steps=1).wait().arguments == {"size": "<Size>"}


def test_a_named_tuple_of_results_can_be_sent_to_another_process(ws):
    Pair = collections.namedtuple("Pair", "low high")
    job = ws.function(lambda x: Pair(x - 1, x + 1)).start(np.float32(2), steps=1).wait()
    ours, theirs = multiprocessing.Pipe()
    ours.send(ws.job(job.id).results())
    assert theirs.recv()[0]._asdict() == {"low": 1, "high": 3}


def test_a_job_resumes_with_its_copy_of_a_function_that_has_been_saved_again(ws):
    ws.feed("w", np.float32(0))
    ws.feed("most", np.float32(2))
    ws.function(lambda x: x + 1).save("add", np.float32(0))
    add = ws.load_function("add")

    @ws.function
    def step():
        ob.check(ws["w"] < ws["most"], "too large")
        ws["w"] = add(ws["w"])

    with pytest.raises(ob.CheckError):
        (job := step.start(steps=5)).wait()
    ws.function(lambda x: x + 10).save("add", np.float32(0))
    ws.feed("most", np.float32(99))
    job.resume().wait()
    assert ws.fetch("w") == 5


def test_a_name_means_the_latest_job_and_is_refused_while_one_runs(ws):
    count = counter(ws)
    first = count.start(name="fit", steps=2).wait()
    second = count.start(name="fit", **FOREVER)
    with pytest.raises(ob.InvalidArgumentError, match="still running"):
        count.start(name="fit", steps=2)
    assert (ws.job("fit").id, ws.job(first.id).results()) == (second.id, [1, 2])
    second.delete()
    assert ws.job("fit").id == first.id
    unnamed = count.start(steps=1)
    assert [job.name for job in ws.jobs()] == ["fit", unnamed.id]
    with pytest.raises(ob.JobNotFoundError):
        ws.job("fat")


def test_an_option_that_the_function_takes_too_is_never_misrouted(ws):
    needs = ws.function(lambda patience: ob.asarray(patience))
    assert needs.start(patience=3, steps=1).wait().results() == [3]

    may_take = ws.function(lambda name="a": ob.asarray(len(name)))
    takes_any = ws.function(lambda **given: ob.asarray(len(given.get("name", ""))))
    for function in (may_take, takes_any):
        job = function.start(name="abc", steps=1).wait()
        assert (job.name, job.results()) == (job.id, [3])
    given = {"evaluate": True, "evaluate_every": 2, "keep_best": True, "patience": 3}
    assert takes_any.start(steps=1, **given).wait().arguments == given

    evaluating = {"evaluate": lambda: ob.asarray(7), "steps": 1}
    with pytest.raises(ob.InvalidArgumentError, match="name= may be the job's option or"):
        may_take.start(name="abc", **evaluating)
    job = takes_any.start(name="abc", **evaluating).wait()
    assert (job.name, job.arguments, job.history()[0][2:]) == ("abc", {}, (0, 7))
    patient = ws.function(lambda patience=1: ob.asarray(patience))
    assert patient.start(patience=3, **evaluating).wait().results() == [3]
    job = may_take.start("ab", name="abc", steps=1).wait()
    assert (job.name, job.arguments, job.results()) == ("abc", {"name": "ab"}, [2])


def test_a_saved_function_takes_the_options(ws):
    count = counter(ws)
    ws.function(lambda scale, patience: count() * scale).save("step", 1.0, patience=7)
    ws.function(lambda: -ws["n"]).save("check")
    step, check = map(ws.load_function, ("step", "check"))
    job = step.start(2.0, patience=7, steps=2, name="saved", evaluate=check).wait()
    assert (job.name, job.arguments) == ("saved", {"scale": 2.0, "patience": 7})
    assert [(x.result, x.evaluation) for x in job.history()] == [(2, -1), (4, -2)]
