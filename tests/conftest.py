import contextlib
import itertools
import os

import pytest

import outboard as ob
from support import servers

_names = itertools.count()


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        action="append",
        choices=["cpu", "cuda", "emulated"],
        help="by default cpu, and cuda if there is a GPU; emulated runs GPU plans on the host",
    )


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        devices = metafunc.config.getoption("device") or servers.available_devices()
        metafunc.parametrize("device", devices, scope="session")


def pytest_configure(config):
    config.addinivalue_line("markers", "on_device: uses the server of each device under test")
    config.addinivalue_line("markers", "not_emulated: a case outside the emulated GPU's sample")
    for name in ("OUTBOARD_ADDRESS", "OUTBOARD_TOKEN"):  # tests use only servers of their own
        os.environ.pop(name, None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "device" in item.fixturenames:
            item.add_marker("on_device")
            if (
                item.get_closest_marker("not_emulated")
                and item.callspec.params["device"] == "emulated"
            ):
                item.add_marker(pytest.mark.skip("outside the sample that the emulated GPU runs"))


@pytest.fixture(scope="session")
def server(device):
    with servers.running(device) as started:
        yield started


@pytest.fixture(scope="session")
def client(server):
    with ob.connect(server.address, server.token) as connected:
        yield connected


@pytest.fixture
def ws(client):
    workspace = client.workspace(f"test-{next(_names)}")
    yield workspace
    with contextlib.suppress(ob.WorkspaceNotFoundError):
        client.delete_workspace(workspace.name)
