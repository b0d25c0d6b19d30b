"""The memory limits that Linux's control groups, and so containers, put on this process."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil


class _Files(NamedTuple):
    """The names that one version of cgroups uses for its files."""

    folder: str
    limit: str
    usage: str
    page_cache: tuple[str, ...]  # lines of memory.stat


_VERSION_1 = _Files(
    "memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)
_VERSION_2 = _Files("", "memory.max", "memory.current", ("active_file", "inactive_file"))


class Group(NamedTuple):
    folder: Path
    files: _Files
    limit: int

    def used(self) -> int:
        """Return the bytes in use, less the page cache, which Linux frees under pressure."""
        stats = dict(map(str.split, (self.folder / "memory.stat").read_text().splitlines()))
        cached = sum(int(stats.get(line, 0)) for line in self.files.page_cache)
        return int((self.folder / self.files.usage).read_text()) - cached


@functools.cache
def limited(root: Path = Path("/")) -> list[Group]:
    """Return those of this process's group and its ancestors that limit its memory."""
    groups = []
    for folder, files in _folders(root):
        if (path := folder / files.limit).exists() and (text := path.read_text().strip()) != "max":
            groups.append(Group(folder, files, int(text)))
    return [group for group in groups if group.limit < psutil.virtual_memory().total]


def _folders(root: Path) -> Iterator[tuple[Path, _Files]]:
    """Yield each group's folder. In a container only the top one exists, and is the process's."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            files, own = _VERSION_1 if controllers else _VERSION_2, Path(name.lstrip("/"))
            for group in (own, *own.parents):
                yield root / "sys/fs/cgroup" / files.folder / group, files
