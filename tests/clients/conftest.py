"""These tests need what `make test-clients` installs, so they run only if their folder is named."""

from pathlib import Path

import pytest

from support import servers
from support.pretrained import only_if_named


def pytest_collection_modifyitems(config, items):
    only_if_named(Path(__file__).parent, config, items)


@pytest.fixture(scope="package")
def team(tmp_path_factory):
    with servers.TeamServer(tmp_path_factory.mktemp("team") / "data") as server:
        server.token("shop", is_application=True)
        yield server


@pytest.fixture(scope="package")
def served(team):
    workspace = team.connect("ada").workspace("served")
    workspace.share("shop", "call")
    return workspace
