"""A server whose runs take as long as their first argument says, and tell where they ran.

A function of a float64 array of seconds gives, as its first output, whether it ran on the event
loop.
"""

import threading
import time

import numpy as np

from outboard_kernels.cpu.backend import CpuBackend
from outboard_kernels.cpu.executable import CpuExecutable
from outboard_server.commands.embedded import serve_parent
from outboard_server.execution.device import Device, Devices


class TelltaleExecutable(CpuExecutable):
    def run(self, arguments, replaced, yield_point):
        feeds = [x for x in arguments if isinstance(x, np.ndarray) and x.dtype == np.float64]
        end = time.monotonic() + (feeds[0].flat[0] if feeds else 0)
        while time.monotonic() < end:
            time.sleep(0.001)
            yield_point()
        stores, fetches = super().run(arguments, replaced, yield_point)
        is_on_loop = np.asarray(threading.current_thread() is threading.main_thread())
        return stores, [is_on_loop, *fetches[1:]] if feeds and fetches else fetches


class TelltaleBackend(CpuBackend):
    def compile(self, program, requester):
        return TelltaleExecutable(program)


if __name__ == "__main__":
    serve_parent(Devices([Device(TelltaleBackend())]))
