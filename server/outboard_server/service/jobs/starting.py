"""Checks a request for a job, and makes its record."""

import time
from collections.abc import Sequence

import numpy as np

from outboard_kernels.program import Spec
from outboard_protocol import limits, wire
from outboard_protocol.errors import DataDependentError, InvalidArgumentError, LimitError, quoted
from outboard_protocol.v1 import jobs_pb2 as pb
from outboard_server.execution.scheduling.callers import current_caller
from outboard_server.service.jobs import records
from outboard_server.service.jobs.records import Parts, frozen
from outboard_server.service.jobs.results import entry_bytes
from outboard_server.state import graphs
from outboard_server.state.changes import Change
from outboard_server.state.contents import JobRecord
from outboard_server.state.workspace import Workspace

MAX_JOBS_PER_WORKSPACE = 100
_MAX_ID_LENGTH = 64
_MAX_ARGUMENT_BYTES = 64 << 10


def check_request(request: pb.StartJobRequest) -> None:
    """Check all that can be checked before the request's data arrives."""
    limits.check_name(request.id, "job", _MAX_ID_LENGTH)
    if request.name:
        limits.check_name(request.name, "job", _MAX_ID_LENGTH)
    if request.arguments.ByteSize() > _MAX_ARGUMENT_BYTES:
        raise LimitError(f"the description of a job's arguments may take {_MAX_ARGUMENT_BYTES:,} B")
    for name in filter(None, (request.function, request.owner)):
        limits.check_name(name, "job's function or owner")
    if not (request.steps and request.every):
        raise InvalidArgumentError("a job's steps and every must be at least 1")
    if not request.timeout >= 0:
        raise InvalidArgumentError(f"a timeout cannot be {request.timeout}")
    limits.check_graph_size(request.graph_bytes)


def adding(workspace: Workspace, job_id: str, record: JobRecord) -> Change:
    if job_id in workspace.jobs:
        raise InvalidArgumentError(f"there is a job {quoted(job_id)} already")
    name = records.job_of(record).name
    if name and any(job.status == pb.Job.STATUS_RUNNING for job in records.named(workspace, name)):
        raise InvalidArgumentError(
            f"a job named {quoted(name)} is still running here; get it with "
            f"ws.job({quoted(name)}), to wait for it or cancel it, or choose another name"
        )
    if len(workspace.jobs) >= MAX_JOBS_PER_WORKSPACE:
        raise LimitError(f"a workspace may keep {MAX_JOBS_PER_WORKSPACE} jobs; delete some")
    return Change(jobs={job_id: record}, is_revision=False)


def new_record(
    workspace: Workspace, request: pb.StartJobRequest, data: Sequence[np.ndarray]
) -> JobRecord:
    """Make a job's record from its request and data. Raise if its results would not fit."""
    user = current_caller.get().account.user
    graph, feeds = data[: 1 + len(request.constants)], data[1 + len(request.constants) :]
    inputs = list(map(frozen, feeds))
    for position, held in sorted(request.held_inputs.items()):
        tensor = workspace.sessions.find(user, held.session).get(held.number).tensor
        workspace.owner.memory.require(tensor.spec.nbytes, "the job's copy of an eager tensor")
        inputs.insert(position, frozen(tensor.read()))
    request.ClearField("data")
    serialized = np.frombuffer(request.SerializeToString(), np.uint8)
    job = pb.Job(
        id=request.id,
        function=request.function,
        name=request.name,
        arguments=request.arguments,
        user=user,
        status=pb.Job.STATUS_RUNNING,
        steps=request.steps,
        started_at=time.time(),
    )
    record = records.pack(job, Parts(frozen(serialized), list(map(frozen, graph)), inputs, ()))

    kept = -(-request.steps // request.every)
    results = kept * entry_bytes(
        _describe(workspace, graph, [x.spec for x in inputs]), request.steps
    )
    what = f"a job that keeps {kept:,} results (every= keeps fewer)"
    workspace.admit(results + record.nbytes, what, current_caller.get().charged())
    return record


def _describe(
    workspace: Workspace, graph: Sequence[np.ndarray], inputs: Sequence[Spec]
) -> list[wire.TensorSpec]:
    """Return the outputs' specs, or none if only a run can tell. Raise if the graph is wrong."""
    try:
        return [wire.TensorSpec(*spec) for spec in graphs.describe(workspace, graph, inputs)]
    except DataDependentError:
        return []
