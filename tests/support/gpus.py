"""A team's server with emulated GPUs, which counts the bytes that are uploaded to each."""

import shutil

from support import servers

_SERVE = """
import pathlib, sys
sys.path.insert(0, {tests!r})
from outboard.cli import main
from outboard_kernels.cuda.backend import CudaBackend
from outboard_server.execution import opening
from outboard_server.execution.device import Device, Devices
from support.host_gpu import HostDriver

class Counting(CudaBackend):
    def upload(self, array, replaced=None):
        with open({log!r}, "a") as log:
            print(array.nbytes, file=log)
        return super().upload(array, replaced)

def open_devices(*_):
    drivers = [HostDriver() for _ in range({gpus})]
    for number, driver in enumerate(drivers):
        driver.name = f"cuda:{{number}}"
    return Devices([Device(Counting(driver)) for driver in drivers]), "using emulated GPUs"

if {gpus}:
    opening.open_devices = open_devices
sys.exit(main())
"""


class GpuServer(servers.TeamServer):
    """`gpus` may be changed before it starts again."""

    gpus = 2

    @property
    def program(self):
        servers.need(shutil.which("g++"), "g++")
        return "-c", _SERVE.format(tests=str(servers.TESTS), gpus=self.gpus, log=str(self._log))

    @property
    def _log(self):
        return self.data.with_suffix(".uploads")

    def uploaded(self):
        return sum(map(int, self._log.read_text().split())) if self._log.exists() else 0
