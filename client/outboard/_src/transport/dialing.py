"""Opens a gRPC channel to a server, and explains why a first connection failed."""

import ipaddress
import os
import re
import urllib.request
from collections.abc import Sequence

import grpc

from outboard._src.transport.retries import ConnectionLost
from outboard_protocol import pem, resolver, wire
from outboard_protocol.credentials import Credentials
from outboard_protocol.errors import AuthenticationError, Error, UnavailableError

_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")  # those that gRPC obeys


def open_channel(
    credentials: Credentials, options: Sequence[tuple[str, int | str]]
) -> grpc.Channel:
    host, name, options = credentials.host, credentials.address, [*options]
    if credentials.is_pinned:
        name = pem.PINNED_NAME
        options.append(("grpc.ssl_target_name_override", name))
    if is_left_to_grpc(host):
        target = f"dns:///{credentials.address}"
        options.append(("grpc.enable_http_proxy", int(not wire.is_loopback(host))))
    else:
        try:
            target = resolver.target_of(host, credentials.port)
        except UnavailableError as error:  # The name may resolve again on a retry.
            raise ConnectionLost(str(error)) from None
        # The target has only addresses, so TLS must be told which name to check.
        options += [("grpc.enable_http_proxy", 0), ("grpc.default_authority", name)]
    if not credentials.uses_tls:
        return grpc.insecure_channel(target, options)
    trusted = grpc.ssl_channel_credentials(credentials.trusted.encode() or None)
    return grpc.secure_channel(target, trusted, options)


def explain(credentials: Credentials, failure: str) -> Error:
    """Return the error for a failed first connection, whose cause gRPC reports only as text."""
    address = credentials.address
    if re.search("CERTIFICATE_VERIFY_FAILED|Hostname Verification|Peer name", failure):
        return AuthenticationError(
            f"the certificate of {address} is not one that this client trusts for it, so "
            f"the token was not sent. Ask its operator for a new invitation ({failure})"
        )
    if "WRONG_VERSION_NUMBER" in failure:
        return UnavailableError(
            f"{address} answers in plain text, and this client expects TLS; if the server "
            f"is meant to run with --insecure, set OUTBOARD_INSECURE=1 ({failure})"
        )
    if not credentials.uses_tls and re.search("Socket closed|reset by peer|Broken pipe", failure):
        return UnavailableError(
            f"{address} hung up on plain text, and may expect TLS: ask for an invitation "
            f"that is made with --tls, or set OUTBOARD_TRUST to its certificate ({failure})"
        )
    return UnavailableError(failure)


def is_left_to_grpc(host: str) -> bool:
    """Whether gRPC can be given the host as it is: it needs no lookup, or a proxy does that."""
    try:
        ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return wire.is_loopback(host) or _has_proxy(host)
    return True


def _has_proxy(host: str) -> bool:
    exempt = {"no": os.environ.get("no_grpc_proxy", os.environ.get("no_proxy", ""))}  # noqa: SIM112
    is_exempt = urllib.request.proxy_bypass_environment(host, exempt)  # type: ignore[attr-defined]
    return any(map(os.environ.get, _PROXY_VARIABLES)) and not is_exempt
