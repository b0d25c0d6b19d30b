"""Starts and stops the process of an embedded server."""

import importlib.util
import json
import os
import subprocess
import sys
import weakref

from outboard import errors
from outboard.transport import forking

_SERVER_MODULES = (
    "cachetools",
    "cryptography",
    "filelock",
    "prometheus_client",
    "grpc_health",
    "grpc_reflection",
    "onnx",
    "psutil",
    "scipy",
)


def require_server_extra() -> None:
    if missing := [name for name in _SERVER_MODULES if importlib.util.find_spec(name) is None]:
        raise errors.UnavailableError(
            f"a server needs {', '.join(missing)}: install Outboard with its 'server' extra, "
            "or with 'cuda12' or 'cuda13' for a GPU"
        )


class ChildServer:
    """It ends when its standard input closes, so it cannot outlive this process."""

    def __init__(self, device: str) -> None:
        require_server_extra()
        self._process = process = subprocess.Popen(
            # -P: a user's own signal.py or queue.py must not shadow the server's imports.
            [sys.executable, "-P", "-m", "outboard_server.embedded", device],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the user's call, not for the workspaces
        )
        self.stop = weakref.finalize(self, _stop, process, os.getpid())
        forking.watch(self)
        assert process.stdout
        with process.stdout:
            report = json.loads(process.stdout.readline() or "{}")
        if "address" not in report:
            self.stop()
            kind = errors.BY_REASON[report.get("reason", "UNAVAILABLE")]
            raise kind(report.get("message", "the embedded server failed to start; see above"))
        self.address: str = report["address"]
        self.token: str = report["token"]

    def suspend(self) -> bool:
        return True

    def resume(self) -> None:
        pass

    def disown(self) -> None:
        if self._process.stdin:
            self._process.stdin.close()


def _stop(process: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() == owner and process.stdin:
        process.stdin.close()
        process.kill()  # it has nothing to save, and may be deep in a computation
        process.wait()
