"""Chooses the credentials of a connection."""

import dataclasses
import os

from outboard._src.transport import login
from outboard_protocol import invitations, pem, wire
from outboard_protocol.credentials import Credentials
from outboard_protocol.errors import InvalidArgumentError


def resolve(
    address: str | None,
    token: str | None,
    trust: str | os.PathLike[str] | None,
    insecure: bool | None,
) -> Credentials:
    """Take each setting from the arguments, else the environment, else the address's login."""
    address = address or default_address()
    token = token or os.environ.get("OUTBOARD_TOKEN")
    if trust is None and insecure is None:
        trust = os.environ.get("OUTBOARD_TRUST")
        answer = os.environ.get("OUTBOARD_INSECURE", "").strip().lower()
        insecure = answer in ("1", "true", "yes") or None
    if not isinstance(address, str):
        raise InvalidArgumentError(
            "give an address as 'HOST:PORT', set OUTBOARD_ADDRESS or run `outboard login`; "
            "for a private server, use outboard.embedded()"
        )
    host, port = wire.split_address(address)
    found = login.for_address(host, port) or Credentials(host, port, "")
    if token:
        found = dataclasses.replace(found, token=_tidy(token) if isinstance(token, str) else token)
    if trust or insecure:
        trusted = read_trusted(trust) if trust else ""
        return dataclasses.replace(found, trusted=trusted, insecure=bool(insecure))
    return found if insecure is None else dataclasses.replace(found, insecure=False)


def read_trusted(file: str | os.PathLike[str]) -> str:
    return pem.read_certificates(file, "the certificate to trust")


def default_address() -> str | None:
    if address := os.environ.get("OUTBOARD_ADDRESS"):
        return address
    if current := login.current():
        return current.address
    if names := login.by_name():
        raise InvalidArgumentError(
            f"no login is the current one; choose among {', '.join(names)} with `outboard use NAME`"
        )
    return None


def _tidy(token: str) -> str:
    """Strip the byte-order mark, line end or quotes that a settings file leaves on a token."""
    token = token.strip("\ufeff \t\r\n'\"")
    if token.startswith((invitations.PREFIX, "outboard login")):
        raise InvalidArgumentError("that token is an invitation; give it to `outboard login`")
    return token
