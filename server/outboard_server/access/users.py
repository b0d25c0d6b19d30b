"""A server's users, in SQLite, so that a command can change them while the server runs."""

import contextlib
import hashlib
import secrets
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from outboard import limits
from outboard.errors import InvalidArgumentError, StorageError, quoted

# A removed user keeps their row, without a token: the name still owns workspaces and grants.
_SCHEMA = """
    PRAGMA journal_mode = WAL;
    CREATE TABLE IF NOT EXISTS users (
        name TEXT PRIMARY KEY,
        token_hash BLOB UNIQUE,
        is_admin INTEGER NOT NULL DEFAULT 0,
        memory_quota INTEGER,
        disk_quota INTEGER
    );
"""


class User(NamedTuple):
    name: str
    is_admin: bool = False
    memory_quota: int | None = None  # None for the server's
    disk_quota: int | None = None


def token_hash(token: str) -> bytes:
    """Tokens are 256 random bits, so a fast hash without salt gives nothing away."""
    return hashlib.sha256(token.encode()).digest()


class Users:
    def __init__(self, data: Path | None) -> None:
        """Without a data folder, they last as long as the process."""
        self._path = data / "users.sqlite" if data else ":memory:"
        if isinstance(self._path, Path) and not self._path.exists():
            self._path.touch(0o600)
        with self._reporting_errors():
            self._database = sqlite3.connect(self._path, check_same_thread=False)
            self._database.executescript(_SCHEMA)

    def close(self) -> None:
        self._database.close()

    def version(self) -> int:
        """Differs once another process has changed the users."""
        return self._database.execute("PRAGMA data_version").fetchone()[0]

    def by_token_hash(self) -> dict[bytes, User]:
        with self._reporting_errors():
            rows = self._database.execute(
                "SELECT token_hash, name, is_admin, memory_quota, disk_quota FROM users "
                "WHERE token_hash IS NOT NULL ORDER BY name"
            )
            return {key: User(name, bool(admin), *quotas) for key, name, admin, *quotas in rows}

    def find(self, name: str) -> User:
        for user in self.by_token_hash().values():
            if user.name == name:
                return user
        raise InvalidArgumentError(f"there is no user {quoted(name)}")

    def add(self, user: User, *, restore: bool = False) -> str:
        """Gives the token. Only with `restore` does a removed user's name come back."""
        name, token = limits.check_user_name(user.name), _new_token()
        with self._changing():
            query = "SELECT token_hash IS NULL FROM users WHERE name = ?"
            match self._database.execute(query, [name]).fetchone():
                case (0,):
                    raise InvalidArgumentError(
                        f"there is a user {quoted(name)} already; `rotate` gives them a new token"
                    )
                case (1,) if not restore:
                    raise InvalidArgumentError(
                        f"{quoted(name)} was removed, but the name still has its workspaces and "
                        "those shared with it. For the same person, add --restore; for another, "
                        "choose another name"
                    )
            self._database.execute(
                "REPLACE INTO users VALUES (?, ?, ?, ?, ?)", [name, token_hash(token), *user[1:]]
            )
        return token

    def update(self, user: User) -> None:
        self._set(user.name, **user._asdict())

    def rotate(self, name: str) -> str:
        """Gives a new token, and revokes the old."""
        self._set(name, token_hash=token_hash(token := _new_token()))
        return token

    def remove(self, name: str) -> None:
        self._set(name, token_hash=None)

    def _set(self, name: str, /, **columns: object) -> None:
        assignments = ", ".join(f"{column} = ?" for column in columns)
        with self._changing():
            self.find(name)
            query = f"UPDATE users SET {assignments} WHERE name = ?"
            self._database.execute(query, [*columns.values(), name])

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self._reporting_errors():
            with self._database:
                self._database.execute("BEGIN IMMEDIATE")
                yield
            self._database.execute("PRAGMA wal_checkpoint")  # so that a backup needs one file

    @contextlib.contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise StorageError(f"cannot use {self._path}: {error}") from None


def _new_token() -> str:
    return f"ob_{secrets.token_urlsafe(32)}"
