"""How a job is stored in its workspace, and so in snapshots.

A record's state is a line with the format's version, then a Job message. Its tensors are the
request that started it, then the graph, constants and inputs of its step and of its evaluation
(while it runs or can be resumed), then its results.
"""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from outboard_protocol.errors import (
    CancelledError,
    Error,
    JobNotFoundError,
    OutOfMemoryError,
    StorageError,
    quoted,
)
from outboard_protocol.v1 import jobs_pb2 as pb
from outboard_protocol.v1.service_pb2 import RunResponse
from outboard_server.execution.residency import ManagedTensor
from outboard_server.service.failures import bounded_message
from outboard_server.state.contents import JobRecord
from outboard_server.state.workspace import Workspace

_RUNNING, _ENDED = b"running 1\n", b"ended 1\n"


CallMessage = pb.StartJobRequest | pb.Evaluation


class StoredCall(NamedTuple):
    graph: Sequence[ManagedTensor]  # its bytes, then its constants
    inputs: Sequence[ManagedTensor]


class Parts(NamedTuple):
    request: ManagedTensor  # a serialized StartJobRequest, without its data
    calls: Sequence[StoredCall]  # the step, then any evaluation
    pages: Sequence[ManagedTensor]  # of results


def pack(job: pb.Job, parts: Parts) -> JobRecord:
    heading = _RUNNING if job.status == pb.Job.STATUS_RUNNING else _ENDED
    calls = [tensor for call in parts.calls for tensor in (*call.graph, *call.inputs)]
    return JobRecord(heading + job.SerializeToString(), (parts.request, *calls, *parts.pages))


def is_running(record: JobRecord) -> bool:
    return record.state.startswith(_RUNNING)


def job_of(record: JobRecord) -> pb.Job:
    if not record.state.startswith((_RUNNING, _ENDED)):
        raise StorageError("the job was saved by a newer release of Outboard")
    return pb.Job.FromString(record.state.partition(b"\n")[2])


def request_of(record: JobRecord) -> pb.StartJobRequest:
    return pb.StartJobRequest.FromString(record.tensors[0].read().tobytes())


def calls_of(request: pb.StartJobRequest) -> list[CallMessage]:
    return [request, request.evaluation] if request.HasField("evaluation") else [request]


def parts_of(record: JobRecord) -> Parts:
    request, tensors, calls = record.tensors[0], iter(record.tensors[1:]), []
    has_calls = is_running(record) or job_of(record).can_resume
    for call in calls_of(request_of(record)) if has_calls else ():
        graph = list(islice(tensors, 1 + len(call.constants)))
        inputs = list(islice(tensors, len(call.feeds) + len(call.held_inputs)))
        calls.append(StoredCall(graph, inputs))
    return Parts(request, calls, list(tensors))


def is_complete(job: pb.Job) -> bool:
    """Whether the job has no step or evaluation left."""
    return job.stopped_early or (job.steps_done >= job.steps and not job.is_evaluation_due)


def end(job: pb.Job, error: Error | None) -> None:
    """Set the final status. A job that is complete is done, even if cancelled."""
    is_cancelled = isinstance(error, CancelledError)
    if error is None or (is_cancelled and is_complete(job)):
        job.status = pb.Job.STATUS_DONE
    else:
        job.status = pb.Job.STATUS_CANCELLED if is_cancelled else pb.Job.STATUS_FAILED
        reason, message = f"REASON_{error.reason}", bounded_message(error)
        job.failure.CopyFrom(RunResponse.Failure(reason=reason, message=message))
        # A job that could not fit must give up all the room that it can.
        is_final = is_cancelled or is_complete(job) or isinstance(error, OutOfMemoryError)
        job.can_resume = not is_final


def ended(record: JobRecord, error: Error | None) -> JobRecord:
    """Return the job's record after its end. It keeps its calls only if it can be resumed."""
    job, parts = job_of(record), parts_of(record)
    end(job, error)
    trimmed = [frozen(page.read().copy()) for page in parts.pages[-1:]]
    calls = parts.calls if job.can_resume else ()
    return pack(job, Parts(parts.request, calls, [*parts.pages[:-1], *trimmed]))


def find(workspace: Workspace, job_id: str) -> JobRecord:
    record = workspace.jobs.get(job_id)
    workspace.require_existence()  # A deleted workspace's records have lost their tensors.
    if record is None:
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
