import itertools

import pytest

from support.kserve import Application
from support.servers import TeamServer

_numbers = itertools.count()


@pytest.fixture(scope="package")
def team(tmp_path_factory):
    with TeamServer(tmp_path_factory.mktemp("team") / "data") as server:
        yield server


@pytest.fixture(scope="package")
def ada(team):
    return team.connect("ada")


@pytest.fixture(scope="package")
def owner(team):
    with Application(team.address, team.token("ada")) as application:
        yield application


@pytest.fixture(scope="package")
def shop(team):
    with Application(team.address, team.token("shop", is_application=True)) as application:
        yield application


@pytest.fixture
def served(ada, shop):
    """A workspace of ada's, which `shop` may call."""
    workspace = ada.workspace(f"served-{next(_numbers)}")
    workspace.share("shop", "call")
    return workspace
