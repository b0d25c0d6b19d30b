"""Jobs: functions that the server repeats by itself. See protos/outboard/v1/jobs.proto."""

import math
import secrets
import time
import warnings
from typing import Any, Literal, NamedTuple, Self, cast

import numpy as np

from outboard._src import job_arguments
from outboard._src.job_history import Entry, History
from outboard._src.job_options import JobOptions
from outboard._src.ops.arguments import integer
from outboard._src.saved.interface import encode_result, encode_tree
from outboard._src.tables import Table, as_html
from outboard._src.trace_cache.cache import Traced
from outboard._src.trace_cache.calls import Call
from outboard._src.tracing.source import user_line
from outboard._src.transport.remote import RemoteWorkspace, check_timeout
from outboard._src.transport.remote_graph import StepOptions
from outboard._src.transport.steps import error_of
from outboard_protocol import limits, wire
from outboard_protocol.errors import DeadlineError, Error, InvalidArgumentError, escaped
from outboard_protocol.v1 import jobs_pb2 as pb
from outboard_protocol.v1.functions_pb2 import Tree
from outboard_protocol.v1.jobs_pb2_grpc import JobsStub

Status = Literal["running", "done", "failed", "cancelled"]


class Best(NamedTuple):
    """A job's best evaluation so far."""

    step: int
    value: float
    checkpoint: str | None  # None if somebody has deleted or replaced it


class Job:
    """From `Function.start` or `Workspace.jobs`. While it runs, its properties ask the server."""

    def __init__(self, remote: RemoteWorkspace, message: pb.Job) -> None:
        self.id = message.id
        self.name = message.name or message.id
        self.arguments = job_arguments.decode(message.arguments)
        self.function = message.function
        self.user = message.user
        self.steps = message.steps
        self.started = message.started_at
        self.workspace = remote.name
        self._remote = remote
        self._seen = message

    @property
    def status(self) -> Status:
        return _status(self._refreshed())

    @property
    def steps_done(self) -> int:
        """How many steps have committed. If a step has failed, this is also its index."""
        return self._refreshed().steps_done

    @property
    def best(self) -> Best | None:
        """The best evaluation so far, if the job was started with `keep_best`."""
        best = self._refreshed().best
        return Best(best.step, best.value, best.checkpoint or None) if best.step else None

    @property
    def stopped_early(self) -> bool:
        """Whether its `patience` ran out before the last step."""
        return self._refreshed().stopped_early

    @property
    def waiting(self) -> str | None:
        """Why a running job cannot go on now, such as a full quota or disk. It keeps trying."""
        return self._refreshed().waiting or None

    @property
    def error(self) -> Error | None:
        """Why the job failed or was cancelled."""
        job = self._refreshed()
        if not job.HasField("failure"):
            return None
        place = "the evaluation after step" if job.is_evaluation_due else "step"
        return error_of(job.failure, f"job {self.name}, {place} {job.steps_done}: ")

    def wait(self, timeout: float | None = None) -> Self:
        """Return when all steps are done and on disk, or raise the job's error.

        The job goes on if the wait times out or is interrupted.
        """
        deadline = time.monotonic() + (check_timeout(timeout) or math.inf)
        while _status(job := self._refreshed(deadline - time.monotonic())) == "running":
            if time.monotonic() >= deadline:
                raise DeadlineError(
                    f"job {self.name} has done {job.steps_done:,} of its {job.steps:,} steps after "
                    f"a wait of {timeout:g} s, and "
                    + (f"is waiting: {job.waiting}" if job.waiting else "goes on")
                )
        if error := self.error:
            raise error
        return self

    def results(self) -> list[Any]:
        """Return the results so far, in the order of their steps, without waiting for more."""
        return self._history(0).results()

    def history(self, since: int = 0) -> list[Entry]:
        """Return the kept and the evaluated steps after step `since`. Only those travel."""
        if not 0 <= (since := integer(since, "since")) < 2**63:
            raise InvalidArgumentError(f"since must be at least 0 and below 2**63, not {since}")
        return self._history(since).after(since)

    def cancel(self) -> None:
        """Stop the job. The steps that it has committed stay, and so do their results."""
        self._see(self._remote.call(JobsStub, "CancelJob", pb.JobId(id=self.id), waits=True))

    def resume(self) -> Self:
        """Have a failed job go on from the step that failed, once the cause has been mended."""
        resumed = self._remote.call(JobsStub, "ResumeJob", pb.JobId(id=self.id), waits=True)
        self._see(resumed)
        _show_warning(resumed)
        return self

    def delete(self) -> None:
        """Stop the job if need be, and forget it and its results. Its best checkpoint stays."""
        deleted = self._remote.call(JobsStub, "DeleteJob", pb.JobId(id=self.id), waits=True)
        if deleted.HasField("job"):
            self._see(deleted.job)

    def __repr__(self) -> str:
        progress = f"{self._seen.steps_done:,} of {self.steps:,} steps"
        return (
            f"<Job {self.name!r} of {self.function!r}: last seen {_status(self._seen)}, {progress}>"
        )

    def _repr_html_(self) -> str:
        job = self._seen
        facts = {"workspace": self.workspace, "id": self.id, "waiting": job.waiting}
        facts["best"] = f"{job.best.value:.5g} at step {job.best.step:,}" if job.best.step else ""
        facts["error"] = job.failure.message
        rows = [[name, escaped(fact)] for name, fact in facts.items() if fact]
        arguments = [[escaped(name), escaped(repr(x))] for name, x in self.arguments.items()]
        tables = [Table(["Job", ""], rows, 2), Table(["Argument", "Value"], arguments, 2)]
        return as_html([repr(self)[1:-1], *(table for table in tables if table.rows)])

    def _history(self, since: int) -> History:
        request = pb.FetchJobResultsRequest(id=self.id, since=since)
        return self._remote.download(JobsStub, "FetchJobResults", request, History.read)

    def _refreshed(self, wait: float = 0) -> pb.Job:
        if _status(self._seen) == "running":
            request = pb.GetJobRequest(id=self.id, wait=wait)
            self._see(self._remote.call(JobsStub, "GetJob", request))
        return self._seen

    def _see(self, message: pb.Job) -> None:
        was_running, self._seen = _status(self._seen) == "running", message
        if was_running and _status(message) != "running":
            self._after_end(message.steps_done)

    def _after_end(self, steps_done: int) -> None:
        """A subclass may act when this process first hears that the job has ended."""


class Prepared(NamedTuple):
    """A call that a job repeats: its step, or its evaluation."""

    traced: Traced
    call: Call
    options: StepOptions

    def fields(self) -> dict[str, Any]:
        """Return the fields that StartJobRequest and Evaluation share."""
        traced = self.traced
        step = traced.graph.step(self.call.inputs + traced.captured, self.options)
        return {
            "results": encode_tree(traced.structure, map(encode_result, traced.leaves)),
            "graph_bytes": len(traced.encoded.serialized),
            "constants": map(wire.encode_spec, traced.encoded.constants),
            "feeds": step.feeds,
            "held_inputs": step.held_inputs,
            "timeout": step.timeout,
        }

    def arrays(self) -> list[np.ndarray]:
        graph, feeds = (
            self.traced.encoded,
            (x for x in self.call.inputs if isinstance(x, np.ndarray)),
        )
        return [np.frombuffer(graph.serialized, np.uint8), *graph.constants, *feeds]


def start(
    remote: RemoteWorkspace,
    function: str,
    arguments: Tree,
    options: JobOptions,
    step: Prepared,
    evaluation: Prepared | None = None,
    id: str | None = None,
) -> Job:
    request = pb.StartJobRequest(
        id=id or new_id(),
        name=options.name,
        function=function[: limits.MAX_NAME_LENGTH],
        arguments=arguments,
        steps=options.steps,
        every=options.every,
        owner=step.options.owner,
        evaluation=evaluation
        and pb.Evaluation(every=options.evaluate_every, **evaluation.fields()),
        goal=evaluation and options.goal(evaluation.traced),
        **step.fields(),
    )
    arrays = step.arrays() + (evaluation.arrays() if evaluation else [])
    _show_warning(started := remote.upload(JobsStub, "StartJob", request, "a job", arrays))
    return Job(remote, started)


def new_id() -> str:
    return secrets.token_hex(6)


def _show_warning(job: pb.Job) -> None:
    if job.warning:
        warnings.warn(f"at {user_line()}: {escaped(job.warning)}", RuntimeWarning, stacklevel=1)


def _status(job: pb.Job) -> Status:
    return cast(Status, pb.Job.Status.Name(job.status).removeprefix("STATUS_").lower())
