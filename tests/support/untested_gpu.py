"""A server on the first GPU, with no self-test, so that one wrong kernel fails only its tests."""

from outboard_kernels.cuda.backend import CudaBackend
from outboard_kernels.cuda.cupy_driver import CupyDriver
from outboard_server.commands.embedded import serve_parent
from outboard_server.execution.device import Device, Devices
from outboard_server.execution.opening import kernel_cache_in

if __name__ == "__main__":
    serve_parent(Devices([Device(CudaBackend(CupyDriver(0, kernel_cache_in(None))))]))
