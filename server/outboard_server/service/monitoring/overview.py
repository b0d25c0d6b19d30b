"""The server's devices, users and activities at one moment."""

import time

from outboard_protocol.v1.monitoring_pb2 import Overview
from outboard_server.execution.quotas.budget import Kind
from outboard_server.execution.scheduling.callers import Activity
from outboard_server.service.jobs.runner import JobInterrupt
from outboard_server.state.runtime import Runtime


def overview_of(runtime: Runtime) -> Overview:
    """Describe the server as it is now. This must be called on the event loop."""
    overview = Overview(
        workspaces_loaded=len(runtime.workspaces.loaded()),
        memory_used=max(0, runtime.host.limit - runtime.host.free),
        memory_limit=runtime.host.limit,
    )
    for device in runtime.devices.all():
        overview.devices.add(
            name=device.name,
            description=device.backend.description,
            memory_used=device.memory.budget.used,
            memory_limit=device.memory.budget.limit,
            seconds=device.scheduler.seconds.copy(),
            waiting=device.scheduler.waiting(),
        )
    for account in sorted(runtime.accounts.all(), key=lambda account: account.user):
        cached = account.memory.bytes_of(Kind.CACHED)
        overview.users.add(
            name=account.user,
            memory_used=max(0, account.memory.used - cached),
            memory_cached=cached,
            memory_quota=account.memory.limit,
            disk_used=account.disk.used,
            disk_quota=account.disk.limit,
        )
    for row in map(_row, runtime.activities.current.values()):
        (overview.jobs if row.HasField("job") else overview.calls).append(row)
    return overview


def hide_others_names(overview: Overview, viewer: str) -> None:
    for row in (*overview.calls, *overview.jobs):
        if viewer not in (row.user, row.workspace.partition("/")[0]):
            row.workspace = ""
            if row.HasField("job"):
                row.job.id = row.job.function = ""
                if row.job.waiting:  # The reason may have names in it.
                    row.job.waiting = "memory or the disk"


def _row(activity: Activity) -> Overview.Activity:
    progress = None
    interrupt = activity.interrupt
    if isinstance(interrupt, JobInterrupt) and (job := interrupt.progress()):
        progress = Overview.Progress(
            id=job.id,
            function=job.function,
            steps=job.steps,
            steps_done=job.steps_done,
            waiting=interrupt.waiting,
        )
    return Overview.Activity(
        number=activity.number,
        user=activity.user,
        workspace=activity.workspace,
        seconds=time.monotonic() - activity.started_at,
        job=progress,
    )
