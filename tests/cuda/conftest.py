import shutil

import pytest

from support import servers
from support.host_gpu import HostDriver


@pytest.fixture(params=["emulated", *servers.available_devices()[1:]])
def driver(request, pytestconfig):
    if request.param == "cuda":
        from outboard_kernels.cuda.cupy_driver import CupyDriver

        return CupyDriver(0, pytestconfig.cache.mkdir("kernels"))
    return request.getfixturevalue("emulated")


@pytest.fixture
def emulated():
    """The host's stand-in for a GPU's driver, for tests that make it misbehave."""
    servers.need(shutil.which("g++"), "g++")
    return HostDriver()
