"""Counts the source files, functions and threads that one warm step passes through.

Run it as `python -m benchmarks.step_path`, and add --list for the functions' names. The step adds
its argument to a blob. Whatever runs for nearly each of many steps is on its path. Only threads
that run Python are counted, so gRPC's own are not.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from types import CodeType, FrameType

import numpy as np

import outboard as ob
from outboard.cli import main as outboard

_STEPS = 1000
_NOT_FUNCTIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>", "<lambda>")

_Path = tuple[list[str], int]  # our functions, as "module:name", and the number of threads


class Tracer:
    def __init__(self) -> None:
        self._functions: Counter[str] = Counter()
        self._threads: Counter[tuple[int, CodeType]] = Counter()  # calls, by thread and function
        threading.setprofile(self._note)
        sys.setprofile(self._note)

    def take(self) -> _Path:
        """What has run for each step since this was last called."""
        functions, threads = self._functions.copy(), self._threads.copy()
        self._functions.clear()
        self._threads.clear()
        often = sorted(name for name, calls in functions.items() if calls >= 0.9 * _STEPS)
        return often, len({thread for (thread, _), n in threads.items() if n >= 0.9 * _STEPS})

    def _note(self, frame: FrameType, event: str, _: object) -> None:
        if event == "call":
            module, code = frame.f_globals.get("__name__") or "", frame.f_code
            self._threads[threading.get_ident(), code] += 1
            if module.startswith("outboard") and code.co_name not in _NOT_FUNCTIONS:
                self._functions[f"{module}:{code.co_qualname}"] += 1


def serve(data: str) -> None:
    tracer = Tracer()
    signal.signal(signal.SIGUSR1, lambda *_: print(json.dumps(tracer.take()), flush=True))
    outboard(["serve", "--listen", "127.0.0.1:0", "--device", "cpu", "--data", data])


def trace_steps(server: subprocess.Popen[str], token: str) -> tuple[_Path, _Path]:
    """The paths through the client and through the server."""
    assert server.stdout
    output, tracer, x = server.stdout, Tracer(), np.ones(4, np.float32)
    with ob.connect(output.readline().split()[-1], token) as client:
        ws = client.workspace("traced")
        ws.feed("total", x)

        @ws.function
        def step(x: ob.Tensor) -> ob.Tensor:
            ws["total"] = total = ws["total"] + x
            return total

        for _ in range(2):  # The first round only warms up.
            for _ in range(_STEPS):
                step(x)
            here = tracer.take()
            os.kill(server.pid, signal.SIGUSR1)
            there = json.loads(output.readline())
    sys.setprofile(None)
    return here, there


def main() -> None:
    with tempfile.TemporaryDirectory() as data:
        add_user = [sys.executable, "-m", "outboard", "user", "add", "tracer", "--data", data]
        token = subprocess.check_output(add_user, text=True).strip()
        command = [sys.executable, "-P", __file__, "--serve", data]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                client_path, server_path = trace_steps(server, token)
            finally:
                server.kill()
    both = sorted({*client_path[0], *server_path[0]}), client_path[1] + server_path[1]
    if "--list" in sys.argv:
        print(*both[0], sep="\n")
    paths = {"client": client_path, "server": server_path, "both": both}
    for side, (names, threads) in paths.items():
        files = {name.partition(":")[0] for name in names}
        print(f"{side}: {len(files)} files, {len(names)} functions, {threads} threads")


if __name__ == "__main__":
    serve(sys.argv[2]) if "--serve" in sys.argv else main()
