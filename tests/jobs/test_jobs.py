import numpy as np
import pytest

import outboard as ob
from outboard_protocol.v1.jobs_pb2 import Job
from outboard_server.service.jobs.results import ResultLog
from outboard_server.service.jobs.runner import MAX_RUNNING_PER_USER
from outboard_server.service.jobs.starting import MAX_JOBS_PER_WORKSPACE
from support.jobs import FOREVER, counter, eventually


def test_a_job_does_what_as_many_calls_do(ws):
    def train(x, *, rate):
        noise = ob.random.normal(x.shape) + ob.random.uniform(x.shape, seed=3)
        ws["w"] = ws["w"] + rate * x * noise
        return ws["w"].sum()

    def outcome(repeat):
        ws.seed(0)
        ws.feed("w", np.zeros(4, np.float32))
        step, x = ws.function(train), np.arange(4, dtype=np.float32)
        return [step(x, rate=0.5), *repeat(step, x), step(x, rate=0.5), *ws.fetch("w")]

    by_calls = outcome(lambda step, x: [step(x, rate=0.5) for _ in range(5)])
    assert outcome(lambda step, x: step.start(x, rate=0.5, steps=5).wait().results()) == by_calls


def test_results_keep_their_nesting_dtypes_and_changing_shapes(ws):
    count = counter(ws)

    @ws.function
    def step(values):
        n = count()
        return {"n": n, "rest": (values[values < n], n > 1, n.astype(ob.bfloat16), "text")}

    results = step.start(np.arange(9), steps=3).wait().results()
    assert [result["rest"][0].tolist() for result in results] == [[0], [0, 1], [0, 1, 2]]
    assert results[1]["rest"][1:] == (True, 2, "text")
    assert results[1]["rest"][2].dtype == ob.bfloat16


def test_results_larger_than_a_page(ws):
    count, values = counter(ws), np.arange(200_000)
    results = ws.function(lambda x: x + count()).start(values, steps=4).wait().results()
    np.testing.assert_array_equal(results, values + np.arange(1, 5)[:, None])


def test_a_function_may_return_nothing(ws):
    count = counter(ws)
    assert ws.function(lambda: [count(), None][1]).start(steps=2).wait().results() == [None, None]
    assert ws.fetch("n") == 2


def test_every_keeps_some_results_and_the_last(ws):
    assert counter(ws).start(steps=10, every=4).wait().results() == [4, 8, 10]


def test_a_job_outlives_its_client_and_that_clients_eager_tensors(server, ws):
    with ob.connect(server.address, server.token) as laptop:
        there = laptop.workspace(ws.name)
        count, scale, offset = counter(there), there.tensor([1, 10]), there.tensor([5, 5])
        step = there.function(lambda a, b: count() * a + b + offset)
        started = step.start(scale, np.array([0, 100]), steps=200)
    (job,) = ws.jobs()
    assert (job.id, job.function, job.steps) == (started.id, "<lambda>", 200)
    assert job.wait().results()[-1].tolist() == [205, 2105]
    assert (ws.job(job.id).status, job.steps_done, job.error) == ("done", 200, None)


def test_a_failed_step_ends_the_job_and_changes_nothing(ws):
    count = counter(ws)
    job = ws.function(lambda table: table[count()]).start(np.arange(4) * 10, steps=9)
    with pytest.raises(ob.IndexOutOfRangeError, match=rf"job {job.id}, step 3: .*test_jobs\.py"):
        job.wait()
    assert (job.status, job.steps_done, job.results()) == ("failed", 3, [10, 20, 30])
    assert ws.fetch("n") == 3


def test_a_failed_job_goes_on_once_the_cause_is_mended(ws):
    count = counter(ws)
    ws.feed("table", np.arange(4))
    job = ws.function(lambda scale: ws["table"][count()] * scale).start(np.int64(10), steps=6)
    for _ in range(2):
        with pytest.raises(ob.IndexOutOfRangeError, match="step 3"):
            job.resume().wait()
    ws.delete("table")
    with pytest.raises(ob.BlobNotFoundError):
        job.resume()
    ws.feed("table", np.arange(9))
    assert job.resume().wait().results() == [10, 20, 30, 40, 50, 60]
    (cancelled := count.start(**FOREVER)).cancel()
    for ended in (job, cancelled):
        with pytest.raises(ob.InvalidArgumentError, match="cannot be resumed"):
            ended.resume()


def test_an_experiment_has_the_blobs_that_it_assigns_to_itself(ws):
    count, clash = counter(ws), "is running here and assigns the blob 'n' too"
    experiments = {"name": "fit"}, {"evaluate": lambda: ws["n"]}
    for first, second in [*((x, {}) for x in experiments), *(({}, x) for x in experiments)]:
        running = count.start(**FOREVER, **first)
        with pytest.raises(ob.InvalidArgumentError, match=clash):
            count.start(steps=1, **second)
        ws.function(lambda: ws.__setitem__("copy", ws["n"])).start(steps=1, name="copy").wait()
        running.cancel()

    running = count.start(**FOREVER)
    with pytest.warns(RuntimeWarning, match=rf"test_jobs\.py.*{clash}"):
        count.start(steps=1).wait()
    running.cancel()


def test_cancelling_keeps_what_has_committed(ws):
    job = counter(ws).start(steps=10**6)
    eventually(lambda: ws.fetch("n") > 3)
    with pytest.raises(ob.DeadlineError, match="goes on"):
        job.wait(0.01)
    ws.jobs()[0].cancel()
    assert job.status == "cancelled"
    assert job.results() == list(range(1, ws.fetch("n") + 1))
    job.cancel()
    with pytest.raises(ob.CancelledError, match=f"step {job.steps_done}: cancelled by"):
        job.wait()


def test_an_endless_step_can_be_cancelled_or_timed_out(ws):
    def spin(x):
        return ob.while_loop(lambda x: x > 0, lambda x: x + 0, x)

    job = ws.function(spin).start(np.int64(1), steps=1)
    job.cancel()
    assert (job.status, job.steps_done) == ("cancelled", 0)
    with pytest.raises(ob.DeadlineError, match=r"step 0: .*did not end within 0\.2 s"):
        ws.function(spin, timeout=0.2).start(np.int64(1), steps=1).wait()


def test_deleting_stops_and_forgets_a_job(ws):
    job = counter(ws).start(**FOREVER)
    job.delete()
    assert ws.jobs() == []
    assert ws.fetch("n") == job.steps_done
    for call in (job.results, job.cancel, job.delete, lambda: ws.job(job.id)):
        with pytest.raises(ob.JobNotFoundError):
            call()


def test_a_stale_trace_is_made_again(ws):
    count = counter(ws)
    count()
    ws.feed("n", np.array([0, 10]))
    assert count.start(steps=1).wait().results()[0].tolist() == [1, 11]


def test_bad_jobs_are_refused_at_the_start(ws):
    count = counter(ws)
    for options in ({"steps": 0}, {"steps": 1.5}, {"steps": 2**64}, {"steps": 1, "every": -1}):
        with pytest.raises(ob.InvalidArgumentError, match=r"steps|every"):
            count.start(**options)
    with pytest.raises(ob.QuotaError, match="every="):
        count.start(steps=2**62)
    with pytest.raises(ob.ShapeError):
        ws.function(lambda x: x @ x).start(np.ones((2, 3)), steps=1)
    with pytest.raises(ob.TracingError):
        ws.function(lambda: count.start(steps=1))()
    assert ws.jobs() == []


@pytest.mark.filterwarnings("ignore:.*assigns the blob 'n' too")
def test_the_number_of_jobs_is_bounded(ws):
    count = counter(ws)
    for _ in range(MAX_JOBS_PER_WORKSPACE - MAX_RUNNING_PER_USER):
        count.start(steps=1).wait()
    running = [count.start(**FOREVER) for _ in range(MAX_RUNNING_PER_USER)]
    with pytest.raises(ob.LimitError, match="at once"):
        count.start(steps=1)
    for job in running:
        job.cancel()
    with pytest.raises(ob.LimitError, match="delete some"):
        count.start(steps=1)
    assert sum(job.steps_done for job in ws.jobs()) == ws.fetch("n")


def test_appending_a_result_leaves_what_a_snapshot_holds_alone(monkeypatch):
    monkeypatch.setattr("time.time", lambda: 1.0)
    log = ResultLog([])
    log.append(Job(), [np.ones(3 << 20, np.uint8)])
    full, partial = log.pages
    before = partial.read().copy()
    resumed = ResultLog(log.pages)
    for each in (log, resumed):
        each.append(Job(), [np.int64(7)])
        assert each.pages[0] is full
    np.testing.assert_array_equal(partial.read(), before)
    np.testing.assert_array_equal(resumed.pages[1].read(), log.pages[1].read())
