import pytest

from support.servers import TeamServer


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    with TeamServer(tmp_path_factory.mktemp("data")) as server:
        yield server
