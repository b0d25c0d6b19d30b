"""The group `outboard jobs`, and its commands."""

import sys
from pathlib import Path

import click

from outboard._src.curves.exporting import export_curves
from outboard._src.curves.scalars import last_values, points
from outboard.cli import common
from outboard.cli.jobs import following, views
from outboard.cli.jobs.choosing import chosen
from outboard_protocol.command_line import UserPath, json_option, report
from outboard_protocol.errors import JobNotFoundError

_EXIT_STATUSES = {"done": 0, "failed": 3, "cancelled": 4, "deleted": 4}
_INTERRUPTED = 130

_words_argument = click.argument("words", nargs=-1, metavar="[JOB]...")
_workspaces_option = click.option(
    "-w",
    "--workspace",
    "workspaces",
    multiple=True,
    metavar="NAME",
    help="Look only in this workspace. It may be given several times.",
)


@click.group(invoke_without_command=True, subcommand_metavar="[COMMAND [ARGS]...]")
@_workspaces_option
@common.address_option
@json_option
@click.pass_context
def jobs(context: click.Context, workspaces: tuple[str, ...], address: str, as_json: bool) -> None:
    """List, follow, compare and export jobs.

    Without a command, this lists the jobs of all workspaces that you may read.

    A JOB is a name or an id, which may have WORKSPACE/ before it, or a pattern such as 'lr-*'.
    """
    if command := context.invoked_subcommand:
        context.default_map = {command: context.params}  # Options count before the command too.
        return
    found = chosen(common.connected(address), workspaces)
    report(as_json, list(map(views.as_json, found)), views.listing(found))


@jobs.command()
@_words_argument
@_workspaces_option
@common.address_option
def follow(words: tuple[str, ...], workspaces: tuple[str, ...], address: str) -> None:
    """Show the progress of jobs until they end. By default, of those that are running.

    It exits with 0 if all are done, 3 if one failed, and else 4 if one was cancelled or
    deleted. Ctrl-C leaves the jobs running.
    """
    client = common.connected(address, reconnect=following.RECONNECT_SECONDS)
    found = [job for job in chosen(client, workspaces, words) if words or job.status == "running"]
    if not found:
        raise JobNotFoundError("no job is running; name one to see how it ended")
    try:
        statuses = following.follow(found)
    except KeyboardInterrupt:
        click.echo("No longer following. The jobs go on.", err=True)
        sys.exit(_INTERRUPTED)
    sys.exit(min(filter(None, map(_EXIT_STATUSES.get, statuses)), default=0))


@jobs.command()
@_words_argument
@_workspaces_option
@common.address_option
@json_option
def compare(
    words: tuple[str, ...], workspaces: tuple[str, ...], address: str, as_json: bool
) -> None:
    """Show the arguments in which jobs differ, and their last and best values."""
    found = chosen(common.connected(address), workspaces, words)
    last = {job: last_values(points(job.history())) for job in found}
    document = [views.as_json(job, last=last[job]) for job in found]
    report(as_json, document, views.comparison(last))


@jobs.command()
@_words_argument
@click.option("--tensorboard", type=UserPath(file_okay=False), help="A folder for event files.")
@click.option("--csv", type=common.FILE, help="A file for one table of all the jobs' steps.")
@_workspaces_option
@common.address_option
def export(
    words: tuple[str, ...],
    tensorboard: Path | None,
    csv: Path | None,
    workspaces: tuple[str, ...],
    address: str,
) -> None:
    """Write the curves of jobs for TensorBoard, or as CSV."""
    if not (tensorboard or csv):
        raise click.UsageError("give --tensorboard, --csv or both")
    if not (found := chosen(common.connected(address), workspaces, words)):
        raise JobNotFoundError("there are no jobs to export")
    export_curves(found, tensorboard=tensorboard, csv=csv)
