"""A server's users, in SQLite, so that a command can change them while the server runs."""

import contextlib
import hashlib
import secrets
import sqlite3
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import NamedTuple

from outboard_protocol import limits
from outboard_protocol.errors import InvalidArgumentError, StorageError, quoted
from outboard_server.state.access.users_file import UsersFile
from outboard_server.state.storage import files, names

# A removed user keeps their row, without a token: the name still owns workspaces and grants.
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS users (
        name TEXT PRIMARY KEY,
        token_hash BLOB UNIQUE,
        is_admin INTEGER NOT NULL DEFAULT 0,
        memory_quota INTEGER,
        disk_quota INTEGER
    )
"""
# A file of format 1 lacks this column, and gains it with its next change.
_UPGRADE = "ALTER TABLE users ADD COLUMN is_application INTEGER NOT NULL DEFAULT 0"


class User(NamedTuple):
    name: str
    is_admin: bool = False
    memory_quota: int | None = None  # None for the server's default
    disk_quota: int | None = None
    is_application: bool = False  # An application can only call models and saved functions.


def token_hash(token: str) -> bytes:
    """Hash a token. It has 256 random bits, so a fast hash without salt gives nothing away."""
    return hashlib.sha256(token.encode()).digest()


class Roster(NamedTuple):
    """The users at one moment."""

    by_token_hash: dict[bytes, User]
    removed: frozenset[str] = frozenset()


class Users:
    """Reads and changes the users. Changes are durable. While the file is unusable, all raise."""

    def __init__(self, data: Path | None) -> None:
        """Without a data folder, users can only be added, and last as long as the process."""
        self._file = UsersFile(data) if data else None
        self._in_memory = Roster({})
        self._has_had_users = False

    def version(self) -> Hashable:
        """Return a value that changes when a command changes the users, or the file is touched."""
        return self._file and self._file.version()

    def version_of_the_rest(self) -> Hashable:
        """Return a value that changes with the rare changes that `version` misses."""
        return self._file and self._file.version_of_the_rest()

    def read(self) -> Roster:
        if not (file := self._file):
            return self._in_memory

        def roster_if_any(database: sqlite3.Connection) -> Roster | None:
            has_tables = database.execute("SELECT 1 FROM sqlite_master").fetchone()
            return _roster(database, file) if has_tables else None

        with files.failing_to(f"use {file.path}"):
            exists = files.size_of(file.path) is not None
            if exists and (roster := file.read(roster_if_any)):
                self._has_had_users = True
                return roster
            if self._has_had_users or names.workspace_folders(file.data):
                raise StorageError(f"{file.path} is {'empty' if exists else 'missing'}")
        return Roster({})

    def by_token_hash(self) -> dict[bytes, User]:
        return self.read().by_token_hash

    def find(self, name: str) -> User:
        return _find(self.read(), name)

    def add(self, user: User, *, restore: bool = False) -> str:
        """Add a user and return their token. A name that has been in use needs `restore`."""
        name, token = limits.check_user_name(user.name), _new_token()
        if not (file := self._file):
            self._in_memory.by_token_hash[token_hash(token)] = user
            return token
        with files.failing_to(f"look for the workspaces of {quoted(name)}"):
            has_access = not restore and names.has_access(file.data, name)
        with file.changing() as database:
            _prepare(database)
            if any(other.name == name for other in _roster(database, file).by_token_hash.values()):
                raise InvalidArgumentError(
                    f"there is a user {quoted(name)} already; `rotate` gives them a new token"
                )
            was_user = database.execute("SELECT 1 FROM users WHERE name = ?", [name]).fetchone()
            if (was_user or has_access) and not restore:
                raise InvalidArgumentError(
                    f"{quoted(name)} {'was removed' if was_user else 'is not in the users file'}, "
                    "but the name still has its workspaces and those shared with it. For the same "
                    "person, add --restore; for another, choose another name"
                )
            database.execute(
                "REPLACE INTO users VALUES (?, ?, ?, ?, ?, ?)", [name, token_hash(token), *user[1:]]
            )
            database.commit()
        return token

    def update(self, user: User) -> None:
        with self._changing() as (file, database):
            _find(_roster(database, file), user.name)
            database.execute(
                "UPDATE users SET is_admin = ?, memory_quota = ?, disk_quota = ?, "
                "is_application = ? WHERE name = ?",
                [*user[1:], user.name],
            )
            database.commit()

    def rotate(self, name: str) -> str:
        """Revoke a user's token, and return a new one."""
        self._replace_token(name, token_hash(token := _new_token()))
        return token

    def remove(self, name: str) -> None:
        self._replace_token(name, None)

    def _replace_token(self, name: str, new: bytes | None) -> None:
        with self._changing() as (file, database):
            roster = _roster(database, file)
            row = database.execute("SELECT token_hash FROM users WHERE name = ?", [name]).fetchone()
            # A removal also completes one that was killed after it had revoked the token.
            if new or not (row and row[0]):
                _find(roster, name)
            database.execute("UPDATE users SET token_hash = ? WHERE name = ?", [new, name])
            with file.revocations.adding(row[0]):
                database.commit()

    @contextlib.contextmanager
    def _changing(self) -> Iterator[tuple[UsersFile, sqlite3.Connection]]:
        assert self._file
        self.read()  # This reports a lost file, before a new one can take its place.
        with self._file.changing() as database:
            _prepare(database)
            yield self._file, database


def _prepare(database: sqlite3.Connection) -> None:
    database.execute(_SCHEMA)
    columns = database.execute("SELECT name FROM pragma_table_info('users')").fetchall()
    if ("is_application",) not in columns:
        database.execute(_UPGRADE)


def _roster(database: sqlite3.Connection, file: UsersFile) -> Roster:
    # Names and hashes are in an index too, so the check notices if either has been altered.
    if (verdict := database.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
        raise sqlite3.DatabaseError(f"it is damaged: {quoted(verdict)}")
    revoked, by_token_hash, removed = file.revocations.read(), {}, set()
    for row in database.execute("SELECT * FROM users ORDER BY name"):
        match row:
            case (str(name), None, *_):
                removed.add(name)
            case (str(name), bytes(hashed), 0 | 1, int() | None, int() | None, *_):
                if hashed.hex() not in revoked:
                    by_token_hash[hashed] = User(name, bool(row[2]), row[3], row[4], any(row[5:]))
            case _:
                raise sqlite3.DatabaseError("it is damaged: a row is malformed")
    return Roster(by_token_hash, frozenset(removed))


def _find(roster: Roster, name: str) -> User:
    for user in roster.by_token_hash.values():
        if user.name == name:
            return user
    raise InvalidArgumentError(f"there is no user {quoted(name)}")


def _new_token() -> str:
    return f"ob_{secrets.token_urlsafe(32)}"
