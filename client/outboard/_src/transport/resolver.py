"""Finds a server's addresses with the system's resolver.

gRPC's own resolver asks DNS servers directly, so it misses names that come from mDNS or from a
VPN's split DNS. Its only switch is a variable for the whole process, which is read once.
"""

import ipaddress
import os
import socket
import urllib.request
from typing import Any

from outboard._src.transport.retries import ConnectionLost
from outboard_protocol import wire

_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")  # those that gRPC obeys


def is_left_to_grpc(host: str) -> bool:
    """True if there is nothing to look up, or if a proxy will look it up."""
    try:
        ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return wire.is_loopback(host) or _has_proxy(host)
    return True


def target_of(host: str, port: int) -> str:
    """A gRPC target with all of the host's addresses, in the system's order of preference."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ConnectionLost(
            f"cannot reach the server at {host}:{port}: the name {host} does not resolve ({error})"
        ) from None
    return "ipv6:" + ",".join(f"[{_as_ipv6(address)}]:{port}" for *_, address in found)


def _as_ipv6(address: tuple[Any, ...]) -> str:
    """A target lists addresses of one family. gRPC dials a mapped one over IPv4."""
    if len(address) == 2:
        return f"::ffff:{address[0]}"
    ip, _, _, interface = address
    return f"{ip}%25{interface}" if interface else ip


def _has_proxy(host: str) -> bool:
    exempt = {"no": os.environ.get("no_grpc_proxy", os.environ.get("no_proxy", ""))}  # noqa: SIM112
    is_exempt = urllib.request.proxy_bypass_environment(host, exempt)  # type: ignore[attr-defined]
    return any(map(os.environ.get, _PROXY_VARIABLES)) and not is_exempt
