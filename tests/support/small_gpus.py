"""The script of a server with emulated GPUs that a data set easily outgrows."""

KIB = 1 << 10
MEMORY = 4096 * KIB
# Two small GPUs, which write to a file how many bytes they have got, and how often they launch.
SMALL_GPUS = f"""
import collections, json, pathlib, sys
from outboard_kernels.cuda.allocator import Allocator
from outboard_kernels.cuda.backend import CudaBackend
from outboard_server.commands.embedded import serve_parent
from outboard_server.execution.device import Device, Devices
from support.host_gpu import HostDriver

counts = collections.Counter()

class Driver(HostDriver):
    def __init__(self, name):
        super().__init__()
        self.name, self.counts, self._blocks = name, counts, {{}}
        allocator = Allocator(self._malloc, self._blocks.pop)
        self.allocate, self.trim = allocator.allocate, allocator.trim

    def _malloc(self, nbytes):
        block = super().allocate(nbytes)
        self._blocks[block.ptr] = block
        return block.ptr

    def synchronize(self):
        super().synchronize()
        pathlib.Path(sys.argv[1]).write_text(json.dumps(counts))

class Backend(CudaBackend):
    def upload(self, array, *into):
        counts["uploaded"] += array.nbytes
        return super().upload(array, *into)

serve_parent(Devices([Device(Backend(Driver(f"cuda:{{k}}")), {MEMORY}) for k in range(2)]))
"""
