"""The conventions that the client's commands and the server's commands share."""

import json
from collections.abc import Iterable
from typing import Any

import click

from outboard_protocol.disk import as_path

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class UserPath(click.Path):
    """A parameter type that returns a `Path`, and expands `~` before it checks the path."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        super().convert(path := as_path(value), param, ctx)
        return path


def report(as_json: bool, document: Any, lines: Iterable[str]) -> None:
    """Print a command's result: the document for --json, and otherwise the lines."""
    for line in [json.dumps(document, allow_nan=False)] if as_json else lines:
        click.echo(line)
