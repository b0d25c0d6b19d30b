"""Starts and stops the process of an embedded server."""

import json
import os
import subprocess
import sys
import weakref
from pathlib import Path

from outboard._src.transport import forking
from outboard_protocol import errors, server_extra


class ChildServer:
    """A server process that ends when its standard input closes, and so with this process."""

    def __init__(self, device: str, data: str | os.PathLike[str] | None) -> None:
        server_extra.require()
        folder = [] if data is None else [Path(data).expanduser().absolute()]
        self._process = process = subprocess.Popen(
            # Without -P, a user's own signal.py or queue.py would shadow the server's imports.
            [sys.executable, "-P", "-m", "outboard_server.commands.embedded", device, *folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C should stop the user's call, and not the server.
        )
        self.stop = weakref.finalize(self, _stop, process, os.getpid(), bool(folder))
        forking.watch(self)
        assert process.stdout
        with process.stdout:
            report = json.loads(process.stdout.readline() or "{}")
        if "address" not in report:
            process.wait()
            self.stop()
            kind = errors.BY_REASON[report.get("reason", "UNAVAILABLE")]
            raise kind(report.get("message", "the embedded server failed to start; see above"))
        self.address: str = report["address"]
        self.token: str = report["token"]

    # These four methods implement `forking.ForkAware`.

    def suspend(self) -> bool:
        return True

    def resume(self) -> None:
        pass

    def leave(self) -> None:
        pass

    def disown(self) -> None:
        if self._process.stdin:
            self._process.stdin.close()


def _stop(process: subprocess.Popen[bytes], owner: int, keeps_data: bool) -> None:
    if os.getpid() == owner and process.stdin:
        was_serving = process.poll() is None
        process.stdin.close()
        if not keeps_data:
            process.kill()  # It has nothing to save, and may be deep in a computation.
        if process.wait() and keeps_data and was_serving:
            raise errors.StorageError("the embedded server failed while saving; see above")
