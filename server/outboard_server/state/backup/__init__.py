"""Copies a data folder to a tar archive and back, and verifies it in both directions."""

from pathlib import Path
from typing import NamedTuple


class Outcome(NamedTuple):
    workspaces: int
    problems: list[str]  # damage that was found, and did not keep the rest from being copied
    replaced: Path | None = None  # where a restore has put the folder's former data
