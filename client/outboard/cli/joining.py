"""The commands that join servers, and choose among them."""

import contextlib
import dataclasses
import getpass
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

import click

from outboard._src.client import Client
from outboard._src.transport import login as stored
from outboard._src.transport import settings
from outboard._src.transport.connection import Connection
from outboard.cli import common
from outboard.cli.common import printable
from outboard_protocol import invitations
from outboard_protocol.command_line import json_option, report

_PROMPT = "Paste the invitation (it is not shown; an empty line gives up): "


# A piece of a wrapped invitation may start with a dash.
@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("invitation", nargs=-1)
@click.option("--trust", type=common.FILE, help="The certificate of a private authority.")
@click.option("--insecure", is_flag=True, help="Accept a server that uses plain text.")
def login(invitation: tuple[str, ...], trust: Path | None, insecure: bool) -> None:
    """Join a server with an invitation from its operator.

    It becomes the current login, and earlier ones are kept. Without INVITATION it asks for one,
    which keeps the token out of the shell's history.
    """
    words = iter(invitation)
    with contextlib.nullcontext(words) if invitation else _pasted_lines() as lines:
        credentials = invitations.decode(lines)
    if unknown := [word for word in words if word.startswith("--")]:
        raise click.NoSuchOption(unknown[0])
    if credentials.insecure and not insecure:
        raise click.UsageError(
            f"{credentials.address} uses plain text, so whoever is on the network can read your "
            "token and data. To accept that, add --insecure"
        )
    if trust:
        credentials = dataclasses.replace(credentials, trusted=settings.read_trusted(trust))
    with Client(Connection(credentials), None) as client:
        name = client.user
    stored.add(credentials, name)
    click.echo(f"logged in to {credentials.address} as {printable(name)}")


@click.command()
@json_option
def logins(as_json: bool) -> None:
    """List the stored logins. A star marks the current one."""
    known = stored.by_name()
    current = next(iter(known)) if stored.current() else None
    names = sorted(known)
    report(
        as_json,
        [{"name": n, "address": known[n].address, "current": n == current} for n in names],
        (f"{'*' if name == current else ' '} {printable(name)}" for name in names),
    )


@click.command()
@click.argument("name")
def use(name: str) -> None:
    """Make another login the current one.

    NAME is one that `outboard logins` lists, or a host, address or user that only one of them has.
    """
    click.echo(f"using {printable(stored.use(name))}")


@click.command()
@click.argument("name", required=False)
def logout(name: str | None) -> None:
    """Forget the current login, or the one named. Its token stays valid until it is rotated."""
    if forgotten := stored.forget(name):
        click.echo(f"forgot {printable(forgotten)}")


@contextlib.contextmanager
def _pasted_lines() -> Iterator[Iterator[str]]:
    lines = (line.decode("ascii", "ignore") for line in sys.stdin.buffer)
    if not sys.stdin.isatty():
        yield lines
    elif sys.platform == "win32":
        yield iter(lambda: getpass.getpass(_PROMPT), "")
    else:
        with _without_echo():
            click.echo(_PROMPT, nl=False, err=True)
            yield itertools.takewhile(str.strip, lines)
        click.echo(err=True)


@contextlib.contextmanager
def _without_echo() -> Iterator[None]:
    """Hide what is typed. `getpass` would do so too, but drops all but a paste's first line."""
    import termios

    usual, hidden = termios.tcgetattr(sys.stdin), termios.tcgetattr(sys.stdin)
    hidden[3] &= ~termios.ECHO  # the local modes
    termios.tcsetattr(sys.stdin, termios.TCSANOW, hidden)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, usual)
