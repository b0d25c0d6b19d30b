"""`outboard doctor`, which checks a box or a laptop's link to one, and says what to do."""

import importlib.metadata
import os
import re
import sys
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import click

from outboard._src.transport import login
from outboard.cli import common
from outboard.cli.link_checks import check_link
from outboard_protocol import server_extra
from outboard_protocol.command_line import json_option, report
from outboard_protocol.findings import Finding

# The checks of a box belong to the server: see outboard_server/commands/doctor/box.py.
BoxChecks = importlib.metadata.entry_points(group="outboard.doctor")["box"].load()
_box_options: Callable[[Any], Any] = BoxChecks.add_options

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}
_VERDICT_WIDTH, _SUBJECT_WIDTH, _WIDTH = 9, 13, 100


def architecture(text: str) -> int:
    """Parse a compute capability: "sm_90", "90" or, as nvidia-smi prints it, "9.0"."""
    found = re.fullmatch(r"(?:sm_?)?([1-9][0-9]?)\.?([0-9])", text.strip().lower())
    if not found:
        raise ValueError(f"{text!r} is not a GPU's architecture, such as sm_90")
    return int("".join(found.groups()))


@click.command()
@click.option(
    "--plan-for",
    type=architecture,
    metavar="sm_90",
    help="Without a GPU: compile our kernels and plan convolutions for this architecture.",
)
@common.address_option
@_box_options
@json_option
def doctor(*, plan_for: int | None, address: str | None, as_json: bool, **options: Any) -> None:
    """Check this machine, and exit with 1 if it has a problem.

    On a box, run it in the environment of `outboard serve`, and give it those of the options below
    that the server gets. With a login, it checks the way to that server too.
    """
    box = BoxChecks(**options)
    if plan_for is not None:
        checks = box.check_plans(plan_for)
    elif address:
        checks = check_link(address)
    else:
        checks = _check_machine(box)
    findings = []
    for finding in checks:
        findings.append(finding)
        if not as_json:
            _show(finding)
    problems = sum(finding.verdict == "problem" for finding in findings)
    summary = {0: "No problem found.", 1: "1 problem found."}.get(
        problems, f"{problems} problems found."
    )
    report(as_json, [finding._asdict() for finding in findings], [summary])
    sys.exit(1 if problems else 0)


def _check_machine(box: Any) -> Iterator[Finding]:
    has_login = bool(os.environ.get("OUTBOARD_ADDRESS")) or login.path().exists()
    can_serve = not server_extra.missing_modules()
    if can_serve:
        yield from box.check_machine(has_login)
    if has_login:
        yield from check_link(None)
    elif not can_serve:
        yield Finding(
            "problem",
            "login",
            "this machine has no login, and no server is installed on it",
            "On a laptop, paste an invitation into `outboard login`. On a box, install Outboard "
            "with its cuda12 or cuda13 extra, or with its server extra for a CPU.",
        )


def _show(finding: Finding) -> None:
    verdict = click.style(finding.verdict.ljust(_VERDICT_WIDTH), fg=_COLOURS[finding.verdict])
    margin = _VERDICT_WIDTH + _SUBJECT_WIDTH
    lines = [
        line
        for text in (finding.fact, finding.advice)
        for line in textwrap.wrap(
            common.printable(" ".join(text.split())),
            _WIDTH - margin,
            break_long_words=False,
            break_on_hyphens=False,
        )
    ]
    click.echo(verdict + finding.subject.ljust(_SUBJECT_WIDTH) + f"\n{' ' * margin}".join(lines))
