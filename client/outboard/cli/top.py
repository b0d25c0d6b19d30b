"""The commands that show what a server is doing."""

import click

COMMANDS: list[click.Command] = []
