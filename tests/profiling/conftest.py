import pytest

from support.servers import TeamServer


@pytest.fixture(scope="package")
def team(tmp_path_factory):
    """A server on the CPU, where each primitive is a kernel."""
    with TeamServer(tmp_path_factory.mktemp("data")) as server:
        yield server
