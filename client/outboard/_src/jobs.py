"""Jobs: functions that the server repeats by itself. See protos/outboard/v1/jobs.proto."""

import functools
import math
import secrets
import time
from collections.abc import Iterator
from typing import Any, Literal, Self, cast

import numpy as np

from outboard._src.ops.arguments import integer
from outboard._src.saved.interface import decode_tree, encode_result, encode_tree
from outboard._src.trace_cache.cache import Traced
from outboard._src.trace_cache.calls import Call
from outboard._src.tracing import trees
from outboard._src.transport import transfers
from outboard._src.transport.remote import RemoteWorkspace, check_timeout
from outboard._src.transport.remote_graph import StepOptions
from outboard._src.transport.steps import error_of
from outboard_protocol import limits, wire
from outboard_protocol.errors import DeadlineError, Error, InvalidArgumentError
from outboard_protocol.v1 import jobs_pb2 as pb
from outboard_protocol.v1.functions_pb2 import Tree
from outboard_protocol.v1.jobs_pb2_grpc import JobsStub

Status = Literal["running", "done", "failed", "cancelled"]


class Job:
    """From `Function.start` or `Workspace.jobs`. While it runs, its properties ask the server."""

    def __init__(self, remote: RemoteWorkspace, message: pb.Job) -> None:
        self.id = message.id
        self.function = message.function
        self.user = message.user
        self.steps = message.steps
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
    def waiting(self) -> str | None:
        """Why a running job cannot go on now, such as a full quota or disk. It keeps trying."""
        return self._refreshed().waiting or None

    @property
    def error(self) -> Error | None:
        """Why the job failed or was cancelled."""
        job = self._refreshed()
        if not job.HasField("failure"):
            return None
        return error_of(job.failure, f"job {job.id}, step {job.steps_done}: ")

    def wait(self, timeout: float | None = None) -> Self:
        """Return when all steps are done and on disk, or raise the job's error.

        The job goes on if the wait times out or is interrupted.
        """
        deadline = time.monotonic() + (check_timeout(timeout) or math.inf)
        while _status(job := self._refreshed(deadline - time.monotonic())) == "running":
            if time.monotonic() >= deadline:
                raise DeadlineError(
                    f"job {job.id} has done {job.steps_done:,} of its {job.steps:,} steps after "
                    f"a wait of {timeout:g} s, and "
                    + (f"is waiting: {job.waiting}" if job.waiting else "goes on")
                )
        if error := self.error:
            raise error
        return self

    def results(self) -> list[Any]:
        """Return the results so far, in the order of their steps, without waiting for more."""
        return self._remote.download(JobsStub, "FetchJobResults", pb.JobId(id=self.id), _results)

    def cancel(self) -> None:
        """Stop the job. The steps that it has committed stay, and so do their results."""
        self._see(self._remote.call(JobsStub, "CancelJob", pb.JobId(id=self.id), waits=True))

    def delete(self) -> None:
        """Stop the job if need be, and forget it and its results."""
        deleted = self._remote.call(JobsStub, "DeleteJob", pb.JobId(id=self.id), waits=True)
        if deleted.HasField("job"):
            self._see(deleted.job)

    def __repr__(self) -> str:
        progress = f"{self._seen.steps_done:,} of {self.steps:,} steps"
        return (
            f"<Job {self.id!r} of {self.function!r}: last seen {_status(self._seen)}, {progress}>"
        )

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


def start(
    remote: RemoteWorkspace,
    name: str,
    call: Call,
    options: StepOptions,
    steps: int,
    every: int,
    traced: Traced,
    id: str | None = None,
) -> Job:
    step = traced.graph.step(call.inputs + traced.captured, options)
    request = pb.StartJobRequest(
        id=id or new_id(),
        function=name[: limits.MAX_NAME_LENGTH],
        steps=count_of(steps, "steps"),
        every=count_of(every, "every"),
        results=encode_tree(traced.structure, map(encode_result, traced.leaves)),
        feeds=step.feeds,
        held_inputs=step.held_inputs,
        owner=step.owner,
        timeout=step.timeout,
    )
    feeds = [x for x in call.inputs if isinstance(x, np.ndarray)]
    return Job(remote, remote.upload_graph(JobsStub, "StartJob", request, traced.encoded, feeds))


def new_id() -> str:
    return secrets.token_hex(6)


def count_of(value: Any, name: str) -> int:
    count = integer(value, name)
    if not 0 < count < 2**63:
        raise InvalidArgumentError(f"{name} must be at least 1 and below 2**63, not {count}")
    return count


def _status(job: pb.Job) -> Status:
    return cast(Status, pb.Job.Status.Name(job.status).removeprefix("STATUS_").lower())


def _results(responses: Iterator[pb.JobResults]) -> list[Any]:
    header = transfers.header_of(responses)
    data = transfers.download_bytes("a job's results", header.nbytes, header, responses)
    leaves, structure = trees.flatten(decode_tree(header.results))
    return [
        trees.unflatten(structure, (next(outputs) if isinstance(x, Tree) else x for x in leaves))
        for outputs in map(iter, _outputs_by_step(data))
    ]


def _outputs_by_step(data: memoryview) -> Iterator[list[np.ndarray]]:
    def take(nbytes: int) -> memoryview:
        nonlocal data
        taken, data = data[:nbytes], data[nbytes:]
        return taken

    while data:
        specs = _specs(bytes(take(int.from_bytes(take(4), "little"))))
        yield [np.frombuffer(take(s.nbytes), s.dtype).reshape(s.shape).copy() for s in specs]


@functools.lru_cache(maxsize=1)  # Most jobs have the same specs at every step.
def _specs(serialized: bytes) -> list[wire.TensorSpec]:
    return [wire.decode_spec(spec) for spec in pb.StepOutputs.FromString(serialized).outputs]
