"""A worker process. Its arguments are a GPU's architecture and the folder of compiled kernels.

Its standard input is a socket, on which it gets one task at a time and answers it. It ends when
that socket closes, even in the middle of a task, so it cannot outlive the server.
"""

import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from outboard_kernels.backend import DeviceFailed
from outboard_kernels.cuda.compiling import codec
from outboard_kernels.cuda.plan_templates import plan_template

_NICENESS = 5  # Users' steps get a core before anybody's compilation does.


def serve(compile_kernel: Callable[[str], bytes]) -> NoReturn:
    tasks: dict[str, Callable[..., object]] = {"plan": plan_template, "compile": compile_kernel}
    server = Connection(sys.stdin.fileno())

    def answer(request: bytes) -> None:
        try:
            task, *arguments = codec.decode(request)
            reply = codec.encode([tasks[task](*arguments), None])
        except DeviceFailed as error:
            reply = codec.encode([None, str(error)])
        except Exception:
            reply = codec.encode([None, traceback.format_exc()])
        with contextlib.suppress(OSError):
            server.send_bytes(reply)

    os.nice(_NICENESS)
    with contextlib.suppress(EOFError, OSError):
        while True:
            threading.Thread(target=answer, args=[server.recv_bytes()]).start()
    os._exit(0)


if __name__ == "__main__":
    from outboard_kernels.cuda.compiling.nvrtc import KernelCache

    architecture, folder = sys.argv[1:]
    serve(KernelCache(Path(folder), architecture).cubin)
