"""The commands that manage who may use a server."""

import click

COMMANDS: list[click.Command] = []
