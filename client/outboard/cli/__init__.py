"""The `outboard` command.

The server's commands, and its half of `doctor`, are plugins: pyproject.toml lists them as entry
points. They are loaded only for --help, or for a command that is not one of the client's own.
"""

import importlib.metadata
from typing import Any

import click

from outboard.cli import contents, joining, running, top
from outboard.cli.jobs.commands import jobs
from outboard_protocol.errors import Error


class _Commands(click.Group):
    def list_commands(self, context: click.Context) -> list[str]:
        self._load_entry_points()
        return super().list_commands(context)

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        if name not in self.commands:
            self._load_entry_points()
        return super().get_command(context, name)

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except BrokenPipeError:  # Click ends quietly on this, as after `| head`.
            raise
        except (Error, OSError) as error:
            raise click.ClickException(str(error)) from None

    def _load_entry_points(self) -> None:
        for entry_point in importlib.metadata.entry_points(group="outboard.commands"):
            self.add_command(entry_point.load(), entry_point.name)


@click.group(
    cls=_Commands,
    commands=[
        contents.ls, contents.put, contents.get, contents.rm, running.run, top.top, top.cancel,
        jobs, joining.login, joining.logins, joining.use, joining.logout,
    ],
)  # fmt: skip
@click.version_option(package_name="outboard")
def main() -> None:
    """Share one GPU box from anywhere."""
