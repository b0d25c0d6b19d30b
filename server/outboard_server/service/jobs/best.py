"""Judges a job's evaluations, and keeps the checkpoint of the best.

A better checkpoint is written under a new name, then the job's record is saved with that name, and
only then is the old checkpoint deleted. So whenever a crash comes, the saved record names a
checkpoint that exists and holds its step. `sweep` deletes whichever other one the crash has left.
"""

import contextlib
import itertools
import math
from collections.abc import Sequence

import numpy as np

from outboard_protocol import wire
from outboard_protocol.errors import CheckError, CheckpointNotFoundError, InvalidArgumentError
from outboard_protocol.v1 import jobs_pb2 as pb
from outboard_server.service.jobs import records
from outboard_server.state.catalogue import Catalogue
from outboard_server.state.workspace import Workspace


def require_number(output: wire.HasSpec) -> None:
    if math.prod(output.shape) != 1:
        shape = list(output.shape)
        raise InvalidArgumentError(f"keep_best needs a single number, not the shape {shape}")


def judge(job: pb.Job, goal: pb.Goal, outputs: Sequence[np.ndarray]) -> bool:
    """Return whether the latest step's evaluation is the best so far. If so, note it in the job."""
    require_number(output := outputs[goal.output])
    value = float(output.item())
    is_better = value > job.best.value if goal.is_highest_best else value < job.best.value
    if is_best := is_better if job.HasField("best") else not math.isnan(value):
        job.best.step, job.best.value = job.steps_done, value
    return is_best


def require_found(job: pb.Job, request: pb.StartJobRequest) -> None:
    """Fail a job that has come to its end without the checkpoint that it was started for."""
    if request.HasField("goal") and not job.HasField("best"):
        raise CheckError(
            "every evaluation was NaN, so there is no best checkpoint; the learning rate may be "
            "too high, and ob.find_nans() shows where a NaN first appears"
        )


def is_out_of_patience(job: pb.Job, request: pb.StartJobRequest) -> bool:
    """Whether the job is to stop early, after the evaluation of its latest step."""
    since_best = (job.steps_done - job.best.step) // request.evaluation.every
    return 0 < request.goal.patience <= since_best and job.steps_done < job.steps


async def write(workspaces: Catalogue, workspace: Workspace, job_id: str) -> str:
    """Write a checkpoint for the job under a name that no other has, and return that name."""
    await sweep(workspaces, workspace, job_id)
    job, writer = records.job_of(records.find(workspace, job_id)), workspaces.writer(workspace)
    taken = {each.name for each in writer.folder.checkpoints.values()}
    stem = f"{job.name or job.id}-best-{job.steps_done}"
    names = itertools.chain([stem], (f"{stem}-{k}" for k in itertools.count(2)))
    name = next(name for name in names if name not in taken)
    await writer.checkpoint(name, _mark(job), replace=False)
    return name


async def sweep(workspaces: Catalogue, workspace: Workspace, job_id: str) -> None:
    """Delete the job's checkpoints, except the one that its record names."""
    job = records.job_of(records.find(workspace, job_id))
    for name in written_by(job, workspaces, workspace) - {job.best.checkpoint}:
        with contextlib.suppress(CheckpointNotFoundError):  # A user has been quicker.
            await workspaces.writer(workspace).delete_checkpoint(name)


def written_by(job: pb.Job, workspaces: Catalogue, workspace: Workspace) -> set[str]:
    """Return the names of the checkpoints that the job has written and nobody has replaced."""
    checkpoints = workspaces.writer(workspace).folder.checkpoints if workspaces.has_disk else {}
    return {each.name for each in checkpoints.values() if each.request == _mark(job)}


def _mark(job: pb.Job) -> str:
    """Return the id of the request for a checkpoint. A later job may have the same id as this."""
    return f"job {job.id} {job.started_at!r}"
