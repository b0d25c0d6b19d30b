"""The `outboard` command."""

from typing import Any

import click

from outboard.cli import backups, contents, doctor, health, joining, running, serving, top, users
from outboard_protocol.errors import Error


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except BrokenPipeError:  # as after `| head`; click ends quietly
            raise
        except (Error, OSError) as error:
            raise click.ClickException(str(error)) from None


@click.group(
    cls=_Commands,
    commands=[
        *(serving.serve, contents.ls, contents.put, contents.get, contents.rm, running.run),
        *(*users.COMMANDS, *joining.COMMANDS, *top.COMMANDS, *health.COMMANDS, doctor.doctor),
        *backups.COMMANDS,
    ],
)
@click.version_option(package_name="outboard")
def main() -> None:
    """Share one GPU box from anywhere."""
