"""Finds which user names have access to a data folder's workspaces, whatever the users file says.

This only reads, so it may run beside a server.
"""

from pathlib import Path
from typing import get_args

from outboard_server.state.contents import Access
from outboard_server.state.storage import files, manifests
from outboard_server.state.storage.folder import LABEL, SNAPSHOT


def workspace_folders(data: Path) -> list[Path]:
    try:
        return [path for path in (data / "workspaces").iterdir() if path.is_dir()]
    except FileNotFoundError:
        return []


def has_access(data: Path, user: str) -> bool:
    """Whether a user of this name would own a workspace, or have one shared with them."""
    return any(_gives_access(folder, user) for folder in workspace_folders(data))


def _gives_access(folder: Path, user: str) -> bool:
    if _bytes_of(folder / LABEL).startswith(f"{user}/".encode()):
        return True
    try:
        document, _ = manifests.read(folder / SNAPSHOT)
    except files.Unreadable:  # It may be mended, so go by what is left of it.
        remains = _bytes_of(folder / SNAPSHOT)
        endings = ["/", *(f'": "{access}"' for access in get_args(Access))]
        return any(f'"{user}{ending}'.encode() in remains for ending in endings)
    return user in document["grants"] or document["workspace"].startswith(f"{user}/")


def _bytes_of(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""
