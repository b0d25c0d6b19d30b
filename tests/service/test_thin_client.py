"""The `outboard` command where the server's dependencies are not installed."""

import re
import subprocess
import sys

import pytest

WITHOUT_THE_EXTRA = """
import sys
from outboard_protocol import server_extra
sys.modules.update(dict.fromkeys(server_extra._MODULES))
from outboard.cli import main
main()
"""


def outboard(*arguments):
    command = [sys.executable, "-c", WITHOUT_THE_EXTRA, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_help_lists_the_commands_of_both_sides():
    listed = re.findall(r"^  (\w+) ", outboard("--help").stdout.partition("Commands:")[2], re.M)
    assert " ".join(listed) == (
        "backup cancel doctor get health jobs login logins logout ls put restore rm run serve top "
        "use user"
    )


def test_a_subcommands_help_needs_no_server():
    assert outboard("user", "add", "--help").stdout.startswith("Usage: ")


@pytest.mark.parametrize(
    "command",
    [
        "serve",
        "user list",
        "user add ada",
        "backup -",
        "restore -",
        "health",
        "doctor --plan-for sm_90",
    ],
)
def test_an_operators_command_names_the_missing_extra(command):
    done = outboard(*command.split())
    assert done.returncode == 1
    assert re.fullmatch(r"Error: a server needs .* its 'server' extra, .*\n", done.stderr)
