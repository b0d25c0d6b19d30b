"""Runs a script against a server of its own: python -m support.with_server DEVICE SCRIPT..."""

import subprocess
import sys

from support import servers

if __name__ == "__main__":
    device, *script = sys.argv[1:]
    with servers.running(device) as server:
        sys.exit(subprocess.call([sys.executable, *script], env=server.environment))
