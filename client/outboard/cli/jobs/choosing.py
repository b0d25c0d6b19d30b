"""Finds the jobs that a command line names."""

import fnmatch
from collections.abc import Sequence

import click

from outboard._src.client import Client
from outboard._src.jobs import Job
from outboard._src.workspace import Workspace
from outboard.cli import common
from outboard_protocol.errors import (
    JobNotFoundError,
    PermissionDeniedError,
    StorageError,
    WorkspaceNotFoundError,
    escaped,
    quoted,
    suggestion,
)
from outboard_protocol.v1 import jobs_pb2 as pb


class Listed(Job):
    """A job whose properties all tell of one answer of the server, until `refresh`."""

    def refresh(self) -> None:
        super()._refreshed()

    def _refreshed(self, wait: float = 0) -> pb.Job:
        return self._seen


def chosen(client: Client, workspaces: Sequence[str], words: Sequence[str] = ()) -> list[Listed]:
    """Return the jobs that the words name, in that order, or else all jobs of the workspaces."""
    if workspaces:
        names = dict.fromkeys(common.existing_workspace(client, name) for name in workspaces)
        jobs = [job for name in names for job in _jobs_of(client, name)]
    else:
        jobs = _all_jobs(client)
    if not words:
        return jobs
    return list(dict.fromkeys(job for word in words for job in _named(word, jobs)))


def _all_jobs(client: Client) -> list[Listed]:
    jobs = []
    for name in client.workspaces():
        try:
            jobs += _jobs_of(client, name)
        except (PermissionDeniedError, WorkspaceNotFoundError):
            continue  # It has been unshared or deleted since it was listed.
        except StorageError as error:
            click.echo(escaped(f"Warning: {quoted(name)} is left out: {error}"), err=True)
    return jobs


def _jobs_of(client: Client, workspace: str) -> list[Listed]:
    """List the jobs without opening the workspace, which would load its tensors."""
    remote = client._remote(workspace)
    return [Listed(remote, job._seen) for job in Workspace(remote).jobs()]


def _named(word: str, jobs: list[Listed]) -> list[Listed]:
    """Return the latest job of that name in each workspace, or else all that fit the pattern."""
    names = {
        job: [prefix + name for prefix in ("", f"{job.workspace}/") for name in (job.name, job.id)]
        for job in jobs
    }
    latest = {job.workspace: job for job in jobs if word in names[job]}
    if found := list(latest.values()) or [job for job in jobs if fnmatch.filter(names[job], word)]:
        return found
    hint = suggestion(word, (job.name for job in jobs))
    raise JobNotFoundError(f"there is no job {quoted(word)}{hint}")
