import shutil

import pytest

from support import servers


@pytest.fixture(params=["emulated", *servers.available_devices()[1:]])
def driver(request, pytestconfig):
    if request.param == "cuda":
        from outboard_kernels.cuda.cupy_driver import CupyDriver

        return CupyDriver(0, pytestconfig.cache.mkdir("kernels"))
    servers.need(shutil.which("g++"), "g++")
    from support.host_gpu import HostDriver

    return HostDriver()
