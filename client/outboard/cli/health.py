"""The command that a supervisor checks a server with."""

import click

COMMANDS: list[click.Command] = []
