import shutil

import pytest

from support import servers


@pytest.fixture(params=["emulated", *servers.available_devices()[1:]])
def driver(request):
    if request.param == "cuda":
        from outboard_kernels.cuda.cupy_driver import CupyDriver

        return CupyDriver()
    servers.need(shutil.which("g++"), "g++")
    from support.host_gpu import HostDriver

    return HostDriver()
