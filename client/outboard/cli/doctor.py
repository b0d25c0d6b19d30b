"""The command that checks a box, or a laptop's way to one, and says what to do."""

import os
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

import click

from outboard._src.transport import login
from outboard._src.transport.child_server import missing_server_modules, require_server_extra
from outboard.cli import common, serving
from outboard.cli.link_checks import check_link
from outboard_protocol.findings import Finding

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}
_VERDICT_WIDTH, _SUBJECT_WIDTH, _WIDTH = 9, 13, 100


def architecture(text: str) -> int:
    """The compute capability in "sm_90", "90" or, as nvidia-smi gives it, "9.0"."""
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
@serving.data_option
@serving.device_option
@serving.cert_option
@serving.key_option
@common.json_option
def doctor(
    *,
    plan_for: int | None,
    address: str | None,
    data: Path,
    device: str,
    cert: Path | None,
    key: Path | None,
    as_json: bool,
) -> None:
    """Check this machine, and exit with 1 if it has a problem.

    On a box, run it in the environment of `outboard serve`, and give it those of the options below
    that the server gets. With a login, it checks the way to that server too.
    """
    if bool(cert) != bool(key):
        raise click.UsageError("--cert and --key go together")
    if plan_for is not None:
        checks = _check_plans(plan_for)
    elif address:
        checks = check_link(address)
    else:
        checks = _check_machine(data, device, cert, key)
    findings = []
    for finding in checks:
        findings.append(finding)
        if not as_json:
            _show(finding)
    problems = sum(finding.verdict == "problem" for finding in findings)
    summary = {0: "No problem found.", 1: "1 problem found."}.get(
        problems, f"{problems} problems found."
    )
    common.report(as_json, [finding._asdict() for finding in findings], [summary])
    sys.exit(1 if problems else 0)


def _check_plans(capability: int) -> Iterator[Finding]:
    require_server_extra()
    from outboard_server.commands.doctor import planning

    return planning.check_plans(capability)


def _check_machine(
    data: Path, device: str, cert: Path | None, key: Path | None
) -> Iterator[Finding]:
    has_login = bool(os.environ.get("OUTBOARD_ADDRESS")) or login.path().exists()
    can_serve = not missing_server_modules()
    if can_serve:
        from outboard_server.commands.doctor import files, gpus, installation

        # A laptop may have the server's packages only for `embedded()`.
        if not has_login or data.exists() or device != "auto" or installation.nvidia_driver():
            if device != "cpu":
                yield from gpus.check_gpus(are_required=device == "cuda")
            yield from files.check_data_folder(data)
            yield files.check_users(data)
            yield from _check_settings()
            yield files.check_certificate(data, cert, key)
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


def _check_settings() -> Iterator[Finding]:
    """The variables that only `outboard serve` reads."""
    try:
        serving.serve.make_context("serve", [])
    except click.UsageError as error:
        yield Finding("problem", "settings", error.format_message(), "Correct that variable.")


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
