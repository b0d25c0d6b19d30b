"""Keeps a task going for each unfinished job."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator

from outboard.errors import (
    AuthenticationError,
    CancelledError,
    Error,
    LimitError,
    PermissionDeniedError,
)
from outboard.v1 import jobs_pb2 as pb
from outboard_server.box import Box
from outboard_server.jobs import records
from outboard_server.jobs.stepping import Stepper
from outboard_server.quotas.accounts import Caller, current_caller
from outboard_server.scheduling.interrupt import Interrupt
from outboard_server.service.failures import as_error
from outboard_server.state.workspace import Workspace

logger = logging.getLogger("outboard")

MAX_RUNNING_PER_USER = 16  # half of their threads, so that their own calls still get through


class JobInterrupt(Interrupt):
    """Stops a job. Among the server's activities, it is what tells a job from a call."""

    def __init__(self, workspace: Workspace, job_id: str, is_user: Callable[[str], bool]) -> None:
        super().__init__()
        self.workspace = workspace
        self.job_id = job_id
        self.user = records.job_of(workspace.jobs[job_id]).user
        self._is_user = is_user

    def cancel(self, error: Error | None = None) -> None:
        if isinstance(error, AuthenticationError):  # a job outlives a token, but not its user
            self.cancel_if_user_is_gone()
        else:
            super().cancel(error)

    def cancel_if_user_is_gone(self) -> None:
        if not self._is_user(self.user):
            super().cancel(PermissionDeniedError(f"the user {self.user} has been removed"))


class _Suspended(Error):
    """The server is stopping, and the next one will go on with the job."""


class Runner:
    """Used on the event loop only."""

    def __init__(self, box: Box, is_user: Callable[[str], bool]) -> None:
        self._box = box
        self._is_user = is_user
        self._active: dict[tuple[Workspace, str], tuple[JobInterrupt, asyncio.Task[None]]] = {}
        self._starting: Counter[str] = Counter()
        self._is_stopping = False

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        resuming = asyncio.create_task(self._resume_all())  # calls need not wait for the loading
        try:
            yield
        finally:
            self._is_stopping = True
            resuming.cancel()
            for interrupt, _ in self._active.values():
                interrupt.cancel(_Suspended())
            await asyncio.wait([resuming, *(task for _, task in self._active.values())])

    @contextlib.contextmanager
    def place_for(self, user: str) -> Iterator[None]:
        """Holds one of the user's places for a job that is not yet launched."""
        running = sum(interrupt.user == user for interrupt, _ in self._active.values())
        if running + self._starting[user] >= MAX_RUNNING_PER_USER:
            raise LimitError(f"a user may run {MAX_RUNNING_PER_USER} jobs at once")
        self._starting[user] += 1
        try:
            yield
        finally:
            self._starting[user] -= 1

    def launch(self, workspace: Workspace, job_id: str) -> None:
        """Unless it has ended, or has been launched before."""
        record = records.find(workspace, job_id)
        if records.is_running(record) and not (self._is_stopping or self.has(workspace, job_id)):
            interrupt = JobInterrupt(workspace, job_id, self._is_user)
            self._active[workspace, job_id] = interrupt, asyncio.create_task(self._run(interrupt))

    def has(self, workspace: Workspace, job_id: str) -> bool:
        """True until the job's end is on disk."""
        return (workspace, job_id) in self._active

    async def wait(self, workspace: Workspace, job_id: str, seconds: float | None = None) -> None:
        self.launch(workspace, job_id)  # in case it is still to be resumed
        if self.has(workspace, job_id):
            await asyncio.wait([self._active[workspace, job_id][1]], timeout=seconds)

    async def cancel(self, workspace: Workspace, job_id: str, by: str) -> None:
        self.launch(workspace, job_id)
        if self.has(workspace, job_id):
            self._active[workspace, job_id][0].cancel(CancelledError(f"cancelled by {by}"))
            await self.wait(workspace, job_id)

    async def _resume_all(self) -> None:
        for owner, name in self._box.workspaces.with_unfinished_jobs():
            try:
                await self._box.workspaces.load(owner, name)
                workspace = self._box.workspaces.find(owner, name)
                for job_id in list(workspace.jobs):
                    self.launch(workspace, job_id)
            except Exception as exception:
                fields = {"event": "jobs_not_resumed", "workspace": f"{owner}/{name}"}
                logger.error("cannot resume jobs: %s", as_error(exception, "Job"), extra=fields)

    async def _run(self, job: JobInterrupt) -> None:
        workspace = job.workspace
        current_caller.set(caller := Caller(self._box.accounts.of(job.user)))
        _log("job_started", job)
        try:
            with caller.held, self._box.activities.tracking(job.user, workspace.path, job):
                error = await self._take_steps(job)
            if not isinstance(error, _Suspended):
                await self._end(job, error)
        finally:
            del self._active[workspace, job.job_id]

    async def _take_steps(self, job: JobInterrupt) -> Error | None:
        """Gives what stopped the job short, if anything did."""
        workspace, in_order = job.workspace, self._box.workers.in_order
        try:
            stepper = await in_order(workspace, lambda: Stepper(workspace, job.job_id, job), job)
            while not stepper.is_done:
                job.cancel_if_user_is_gone()
                await in_order(workspace, stepper.step, job)
        except (_Suspended, CancelledError) as stop:  # which is no failure for the log to count
            return stop.with_traceback(None)
        except Exception as exception:
            return as_error(exception, "Job").with_traceback(None)
        return None

    async def _end(self, job: JobInterrupt, error: Error | None) -> None:
        workspace = job.workspace

        def end() -> None:
            workspace.jobs[job.job_id] = records.ended(workspace.jobs[job.job_id], error)
            workspace.note_change()

        await self._box.workers.in_order(workspace, end)
        status = pb.Job.Status.Name(records.job_of(workspace.jobs[job.job_id]).status)
        reason = {"reason": error.reason} if error else {}
        _log("job_ended", job, status=status.removeprefix("STATUS_").lower(), **reason)
        if not workspace.is_deleted:
            try:
                await self._box.workspaces.save(workspace)
            except Error as failure:
                logger.error("cannot save a job's end: %s", failure, extra=_fields(job))


def _log(event: str, job: JobInterrupt, **more: str) -> None:
    logger.info(event.replace("_", " "), extra={"event": event, **_fields(job), **more})


def _fields(job: JobInterrupt) -> dict[str, object]:
    steps_done = records.job_of(job.workspace.jobs[job.job_id]).steps_done
    return {
        "user": job.user,
        "workspace": job.workspace.path,
        "job": job.job_id,
        "step": steps_done,
    }
