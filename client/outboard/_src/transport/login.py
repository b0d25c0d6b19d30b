"""The stored logins: a file for each in the folder `login.d`, and the current one in `login`.

A token cannot be shown twice. So each file is written whole and by itself, and only `forget` or a
newer token of the same user on the same server removes one.
"""

import os
import secrets
import urllib.parse
from pathlib import Path

import click

from outboard_protocol import disk
from outboard_protocol.credentials import Credentials
from outboard_protocol.errors import InvalidArgumentError, quoted


def path() -> Path:
    """Return the file of the current login."""
    chosen = os.environ.get("OUTBOARD_LOGIN_FILE")
    return disk.as_path(chosen or f"{click.get_app_dir('outboard')}/login")


def current() -> Credentials | None:
    return _read(path())


def by_name() -> dict[str, Credentials]:
    """Return all logins: the current one, and then the others, the last used first."""
    kept, active = _kept(), current()
    if active is None:
        return kept
    name = next((name for name in kept if kept[name] == active), None)
    return {name or _unused(active.address, kept): active} | kept


def for_address(host: str, port: int) -> Credentials | None:
    if (active := current()) and active.is_for(host, port):
        return active
    return next((login for login in _kept().values() if login.is_for(host, port)), None)


def add(credentials: Credentials, user: str) -> None:
    """Make a new login the current one. Its name is USER@HOST:PORT."""
    _keep_current()
    kept, name = _kept(), f"{user}@{credentials.address}"
    if (old := kept.get(name)) and not _supersedes(credentials, old):
        disk.rename(_file_of(name), _file_of(_unused(name, kept)))
    _activate(name, credentials)
    for other, login in kept.items():
        if other != name and login == credentials:
            disk.remove(_file_of(other))


def use(choice: str) -> str:
    """Make a stored login the current one, and return its name."""
    _keep_current()
    name, credentials = _chosen(choice)
    _activate(name, credentials)
    return name


def forget(choice: str | None) -> str | None:
    """Remove a login, by default the current one, and return its name. None takes its place."""
    active = current()
    if choice is None and active is None:
        return None
    name, credentials = _chosen(choice or next(iter(by_name())))
    disk.remove(_file_of(name))
    if credentials == active:
        disk.remove(path())
    return name


def _chosen(choice: str) -> tuple[str, Credentials]:
    """Find a login by its name, or by an address, a host or a user that only one login has."""
    known = by_name()
    if choice in known:
        return choice, known[choice]
    matches = [
        name
        for name, login in known.items()
        if choice.lower() in (login.address.lower(), login.host.lower(), name.rpartition(":")[0])
        or choice == name.rpartition("@")[0]
    ]
    if len(matches) != 1:
        problem = "several logins match" if matches else "no login matches"
        listed = ", ".join(matches or known) or "none"
        raise InvalidArgumentError(f"{problem} {quoted(choice)}; you have {listed}")
    return matches[0], known[matches[0]]


def _supersedes(new: Credentials, old: Credentials) -> bool:
    """Whether both are for one server. A tunnel's address may lead to several in turn."""
    return new.token == old.token or (new.is_pinned and new.trusted == old.trusted)


def _keep_current() -> None:
    """Store the current login before its file is replaced. One made by hand has no other copy."""
    disk.make_folder(path().parent)
    disk.make_folder(_folder())
    try:
        active = current()
    except InvalidArgumentError:
        disk.rename(path(), Path(f"{path()}.damaged-{secrets.token_hex(4)}"))
        return
    if active and active not in (kept := _kept()).values():
        disk.write_privately(_file_of(_unused(active.address, kept)), active.as_json())


def _activate(name: str, credentials: Credentials) -> None:
    for file in (_file_of(name), path()):
        disk.write_privately(file, credentials.as_json())


def _kept() -> dict[str, Credentials]:
    files = sorted(_folder().glob("*.json"), key=lambda file: -file.stat().st_mtime_ns)
    return {urllib.parse.unquote(file.stem): login for file in files if (login := _read(file))}


def _read(file: Path) -> Credentials | None:
    try:
        return Credentials.from_json(file.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError, InvalidArgumentError) as error:
        raise InvalidArgumentError(
            f"cannot read the login in {file}, so mend or remove that file: {error}"
        ) from None


def _unused(name: str, taken: dict[str, Credentials]) -> str:
    candidates = (name, *(f"{name}-{number}" for number in range(1, len(taken) + 1)))
    return next(candidate for candidate in candidates if candidate not in taken)


def _folder() -> Path:
    return Path(f"{path()}.d")


def _file_of(name: str) -> Path:
    return _folder() / f"{urllib.parse.quote(name, safe='@')}.json"
