"""Finds a server's addresses with the system's resolver.

gRPC's own resolver asks DNS servers directly, so it misses names that come from mDNS or from a
VPN's split DNS. Its only switch is a variable for the whole process, which is read once.
"""

import socket
from typing import Any

from outboard_protocol.errors import UnavailableError


def target_of(host: str, port: int) -> str:
    """Return a gRPC target with all of the host's addresses, in the system's order."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise UnavailableError(
            f"cannot reach the server at {host}:{port}: the name {host} does not resolve ({error})"
        ) from None
    return "ipv6:" + ",".join(f"[{_as_ipv6(address)}]:{port}" for *_, address in found)


def _as_ipv6(address: tuple[Any, ...]) -> str:
    """Write an address as IPv6, since a target has one family. gRPC dials mapped ones as IPv4."""
    if len(address) == 2:
        return f"::ffff:{address[0]}"
    ip, _, _, interface = address
    return f"{ip}%25{interface}" if interface else ip
