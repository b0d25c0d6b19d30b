"""Invitations, the stored login, and which credentials a connection gets."""

import base64
import dataclasses
import json
import os
import tempfile
import zlib
from pathlib import Path

import click

from outboard import wire
from outboard.errors import InvalidArgumentError
from outboard.transport.credentials import Credentials

_PREFIX = "ob1_"


def as_invitation(credentials: Credentials) -> str:
    """One word that a shell leaves alone. Its checksum shows if a paste has cut it short."""
    packed = zlib.compress(_as_json(credentials))
    return _PREFIX + base64.urlsafe_b64encode(packed).decode().rstrip("=")


def from_invitation(line: str) -> Credentials:
    try:
        word = "".join(line[line.index(_PREFIX) + len(_PREFIX) :].split())
        return Credentials(**json.loads(zlib.decompress(base64.urlsafe_b64decode(word + "=="))))
    except (ValueError, TypeError, zlib.error):
        raise InvalidArgumentError(
            f"that is not a whole invitation, which is one long word that starts with {_PREFIX}"
        ) from None


def path() -> Path:
    return Path(os.environ.get("OUTBOARD_LOGIN_FILE") or f"{click.get_app_dir('outboard')}/login")


def store(credentials: Credentials) -> None:
    path().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_privately(path(), _as_json(credentials))


def stored() -> Credentials | None:
    try:
        return Credentials(**json.loads(path().read_bytes()))
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError) as error:
        raise InvalidArgumentError(f"cannot read {path()}, so log in again: {error}") from None


def resolve(
    address: str | None,
    token: str | None,
    trust: str | os.PathLike[str] | None,
    insecure: bool | None,
) -> Credentials:
    """From the arguments, then the environment, then the login if it is for that address."""
    address = address or os.environ.get("OUTBOARD_ADDRESS")
    token = token or os.environ.get("OUTBOARD_TOKEN")
    if trust is None and insecure is None:
        trust = os.environ.get("OUTBOARD_TRUST")
        insecure = os.environ.get("OUTBOARD_INSECURE", "").lower() in ("1", "true", "yes") or None
    found = stored()
    address = address or (found.address if found else None)
    if not isinstance(address, str):
        raise InvalidArgumentError(
            "give an address as 'HOST:PORT', set OUTBOARD_ADDRESS or run `outboard login`; "
            "for a private server, use outboard.embedded()"
        )
    host, port = wire.split_address(address)
    if found is None or (found.host.lower(), found.port) != (host.lower(), port):
        found = Credentials(host, port, "")
    if token:
        found = dataclasses.replace(found, token=token.strip() if isinstance(token, str) else token)
    if trust or insecure:
        trusted = read_trusted(trust) if trust else ""
        return dataclasses.replace(found, trusted=trusted, insecure=bool(insecure))
    return found if insecure is None else dataclasses.replace(found, insecure=False)


def read_trusted(file: str | os.PathLike[str]) -> str:
    try:
        text = Path(file).read_text(errors="replace")
    except OSError as error:
        raise InvalidArgumentError(f"cannot read the certificate to trust: {error}") from None
    if not text:
        raise InvalidArgumentError(f"{file} is empty, and should hold the certificate to trust")
    return text


def write_privately(file: Path, data: bytes) -> None:
    """Whole or not at all, and never readable by others."""
    with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as temporary:
        temporary.write(data)
        temporary.flush()
        os.fsync(temporary.fileno())
    Path(temporary.name).replace(file)


def _as_json(credentials: Credentials) -> bytes:
    return json.dumps(dataclasses.asdict(credentials)).encode()
