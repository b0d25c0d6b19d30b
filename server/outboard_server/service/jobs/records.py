"""How a job is stored in its workspace, and so in snapshots.

A record's state is a line with the format's version, then a Job message. Its tensors are the
request that started it, then the graph, constants and inputs (until it ends), then its results.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from outboard_protocol.errors import CancelledError, Error, JobNotFoundError, StorageError, quoted
from outboard_protocol.v1 import jobs_pb2 as pb
from outboard_protocol.v1.service_pb2 import RunResponse
from outboard_server.execution.residency import ManagedTensor
from outboard_server.service.failures import bounded_message
from outboard_server.state.contents import JobRecord
from outboard_server.state.workspace import Workspace

_RUNNING, _ENDED = b"running 1\n", b"ended 1\n"


class Parts(NamedTuple):
    request: ManagedTensor  # a serialized StartJobRequest, without its data
    graph: Sequence[ManagedTensor]  # its bytes, then its constants
    inputs: Sequence[ManagedTensor]
    pages: Sequence[ManagedTensor]  # of results


def pack(job: pb.Job, parts: Parts) -> JobRecord:
    heading = _RUNNING if job.status == pb.Job.STATUS_RUNNING else _ENDED
    tensors = (parts.request, *parts.graph, *parts.inputs, *parts.pages)
    return JobRecord(heading + job.SerializeToString(), tensors)


def is_running(record: JobRecord) -> bool:
    return record.state.startswith(_RUNNING)


def job_of(record: JobRecord) -> pb.Job:
    if not record.state.startswith((_RUNNING, _ENDED)):
        raise StorageError("the job was saved by a newer release of Outboard")
    return pb.Job.FromString(record.state.partition(b"\n")[2])


def request_of(record: JobRecord) -> pb.StartJobRequest:
    return pb.StartJobRequest.FromString(record.tensors[0].read().tobytes())


def parts_of(record: JobRecord) -> Parts:
    first, *rest = record.tensors
    if not is_running(record):
        return Parts(first, (), (), rest)
    request = request_of(record)
    inputs_at = 1 + len(request.constants)
    pages_at = inputs_at + len(request.feeds) + len(request.held_inputs)
    return Parts(first, rest[:inputs_at], rest[inputs_at:pages_at], rest[pages_at:])


def end(job: pb.Job, error: Error | None) -> None:
    """Set the final status. A job that has taken all its steps is done, even if cancelled."""
    is_cancelled = isinstance(error, CancelledError)
    if error is None or (is_cancelled and job.steps_done == job.steps):
        job.status = pb.Job.STATUS_DONE
    else:
        job.status = pb.Job.STATUS_CANCELLED if is_cancelled else pb.Job.STATUS_FAILED
        reason, message = f"REASON_{error.reason}", bounded_message(error)
        job.failure.CopyFrom(RunResponse.Failure(reason=reason, message=message))


def ended(record: JobRecord, error: Error | None) -> JobRecord:
    """Return the job's final record, without the graph and inputs that only steps would need."""
    job, parts = job_of(record), parts_of(record)
    end(job, error)
    trimmed = [frozen(page.read().copy()) for page in parts.pages[-1:]]
    return pack(job, Parts(parts.request, (), (), [*parts.pages[:-1], *trimmed]))


def find(workspace: Workspace, job_id: str) -> JobRecord:
    if (record := workspace.jobs.get(job_id)) is None:
        raise JobNotFoundError(f"there is no job {quoted(job_id)}")
    return record


def named(workspace: Workspace, name: str) -> list[pb.Job]:
    """Return the jobs of that name, the latest last."""
    return [job for job in map(job_of, workspace.jobs.values()) if job.name == name]


def resolve(workspace: Workspace, id_or_name: str) -> str:
    """Return the id of the job that a user means."""
    if id_or_name and id_or_name not in workspace.jobs and (jobs := named(workspace, id_or_name)):
        return jobs[-1].id
    return id_or_name


def frozen(array: np.ndarray) -> ManagedTensor:
    """Return a tensor that no run may overwrite, so that it can be read at any time."""
    tensor = ManagedTensor(array)
    tensor.share()
    return tensor
