import itertools

import pytest
from click.testing import CliRunner

from outboard.cli import main
from support.servers import TeamServer

_numbers = itertools.count()


@pytest.fixture(scope="package")
def team(tmp_path_factory):
    with TeamServer(tmp_path_factory.mktemp("team") / "data") as server:
        yield server


@pytest.fixture
def new_user(team):
    """Gives the client of a user whom no other test knows."""
    return lambda **options: team.connect(f"user{next(_numbers)}", **options)


@pytest.fixture
def ada(new_user):
    return new_user()


@pytest.fixture
def bob(new_user):
    return new_user()


@pytest.fixture
def outboard(tmp_path, monkeypatch):
    """Runs the command, with a login of this test's own, and gives what it printed."""
    monkeypatch.setenv("OUTBOARD_LOGIN_FILE", str(tmp_path / "config" / "login"))

    def run(*arguments, status=0, **options):
        words = list(map(str, arguments))
        result = CliRunner().invoke(main, words, catch_exceptions=False, **options)
        assert result.exit_code == status, result.output
        return result.stderr if status else result.stdout

    return run
