"""The script of a server with emulated GPUs that a data set easily outgrows."""

KIB = 1 << 10
MEMORY = 4096 * KIB
# Two small GPUs, which write to a file how many bytes they have got, and how often they launch.
SMALL_GPUS = f"""
import collections, sys
from outboard_kernels.cuda.backend import CudaBackend
from outboard_server.commands.embedded import serve_parent
from outboard_server.execution.device import Device, Devices
from support.host_gpu import CountingDriver

counts = collections.Counter()

class Driver(CountingDriver):
    def __init__(self, name):
        super().__init__(sys.argv[1])
        self.name, self.counts = name, counts

class Backend(CudaBackend):
    def upload(self, array, *into):
        counts["uploaded"] += array.nbytes
        return super().upload(array, *into)

serve_parent(Devices([Device(Backend(Driver(f"cuda:{{k}}")), {MEMORY}) for k in range(2)]))
"""
