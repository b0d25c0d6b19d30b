"""The process behind `outboard.embedded()`.

It writes one line of JSON with its address and token, or an error, and ends when its standard
input closes, however its parent ended.
"""

import json
import os
import secrets
import sys
import threading
from typing import cast

from outboard.errors import Error
from outboard_server.runtime.box import UNLIMITED, Box, Settings
from outboard_server.runtime.device import DeviceChoice, Devices, open_devices
from outboard_server.service.admission import Gate
from outboard_server.service.server import serve


def serve_parent(devices: Devices) -> None:
    token = secrets.token_urlsafe(32)  # other accounts on this machine can reach loopback too
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    box = Box(devices, Settings(memory_quota=UNLIMITED))
    serve(
        "127.0.0.1:0", box, Gate(box, token), lambda address: _report(address=address, token=token)
    )


def _exit_with_parent() -> None:
    sys.stdin.buffer.read()
    os._exit(0)  # nothing here outlives the parent, so no run needs to finish


def _report(**fields: str) -> None:
    print(json.dumps(fields), flush=True)


if __name__ == "__main__":
    try:
        serve_parent(open_devices(cast(DeviceChoice, sys.argv[1]))[0])
    except Error as error:
        _report(reason=error.reason, message=str(error))
        os._exit(1)
