"""What a job does beyond its own record: the blobs that it assigns, and the workspaces it reads."""

from typing import NamedTuple

from outboard_protocol.errors import InvalidArgumentError, quoted
from outboard_server.service.jobs import records
from outboard_server.state import graphs
from outboard_server.state.contents import JobRecord
from outboard_server.state.workspace import Workspace


class Effects(NamedTuple):
    assigned: set[str]
    workspaces_read: set[str]  # the paths of the others, which its step or its evaluation reads

    @classmethod
    def of(cls, workspace: Workspace, record: JobRecord) -> "Effects":
        effects = cls(set(), set())
        for call in records.parts_of(record).calls:
            module = graphs.decode(workspace, [tensor.read() for tensor in call.graph])
            effects.assigned.update(module.graph.assigned_blobs)
            effects.workspaces_read.update(blob.workspace for blob in module.foreign_blobs)
        return effects


def check_company(workspace: Workspace, record: JobRecord, assigned: set[str]) -> str:
    """Raise if a job may not run beside those that are running. Return a warning, or "".

    A job with a name or an evaluation stands for one experiment, whose history and best checkpoint
    mean nothing if another job trains the same weights. Other jobs are only repeated calls, and so
    may take turns on a blob as calls do.
    """
    name, warning = records.job_of(record).name, ""
    for other in filter(records.is_running, list(workspace.jobs.values())):
        job = records.job_of(other)
        label = quoted(job.name or job.id)
        if name and job.name == name:
            raise InvalidArgumentError(
                f"a job named {label} is still running here, and sees whatever this program has "
                f"changed in the workspace; get it with ws.job({label}), to wait for it or cancel "
                "it, or start the new one in a fork"
            )
        if common := assigned and assigned & Effects.of(workspace, other).assigned:
            warning = (
                f"the job {label} is running here and assigns the blob {quoted(min(common))} too, "
                "so each job would go on from the other's steps; wait for that one or cancel it, "
                "or give each job a fork of its own"
            )
            if _is_experiment(record) or _is_experiment(other):
                raise InvalidArgumentError(warning)
    return warning


def _is_experiment(record: JobRecord) -> bool:
    request = records.request_of(record)
    return bool(request.name) or request.HasField("evaluation")
