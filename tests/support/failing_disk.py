"""Makes the calls on a folder's files fail at a chosen point, and notes what is left unsynced.

Run as a module, it is the `outboard` command with such a disk: see `FailingServer`.
"""

import builtins
import errno
import io
import os
import sys
from pathlib import Path

import numpy as np

from support.servers import TESTS, TeamServer

# The chosen call fails; then all calls of its kind do, as on a full disk; or every call does.
MODES = ("once", "that kind from then on", "all from then on")
_KINDS = (
    "write",
    "open",
    "fsync",
    "rename",
    "replace",
    "link",
    "unlink",
    "mkdir",
    "rmdir",
    "utime",
)
_STATE = np.dtype([(name, int) for name in ("point", "mode", "calls", "failed_kind")])


class Switch:
    """Its state is in a file, so that it also works on another process."""

    def __init__(self, path):
        is_new = not path.exists()
        self._state = np.memmap(path, _STATE, "w+" if is_new else "r+", shape=1)[0]
        if is_new:
            self.repair()

    def fail_at(self, point, mode):
        self._state["calls"], self._state["failed_kind"] = 0, -1
        self._state["mode"], self._state["point"] = MODES.index(mode), point

    def repair(self):
        self.fail_at(-1, "once")

    @property
    def has_failed(self):
        return self._state["failed_kind"] >= 0

    def call(self, kind):
        state, kind = self._state, _KINDS.index(kind)
        state["calls"] += 1
        if state["calls"] - 1 == state["point"]:
            state["failed_kind"] = kind
        elif not (self.has_failed and (False, kind == state["failed_kind"], True)[state["mode"]]):
            return
        raise OSError(errno.EIO, os.strerror(errno.EIO))


class FailingDisk:
    def __init__(self, root, switch, patch=setattr, reads_fail=True):
        self._reads_fail = reads_fail
        self._root, self._switch = Path(root), switch
        self._unsynced = set()  # inodes
        self._open = io.open
        for kind in _KINDS[1:]:
            patch(os, kind, self._wrapped(kind, getattr(os, kind)))
        for module in (io, builtins):
            patch(module, "open", self._open_file)

    def unsynced(self):
        """The files and folders with a change that a power cut would undo."""
        paths = [self._root, *self._root.rglob("*")]
        return [p for p in paths if p.stat().st_ino in self._unsynced and ".tmp" not in str(p)]

    def _is_ours(self, path):
        return not isinstance(path, int) and Path(os.fsdecode(path)).is_relative_to(self._root)

    def _wrapped(self, kind, real):
        def call(*arguments, **options):
            if not (kind == "fsync" or options.get("dir_fd") or self._is_ours(arguments[0])):
                return real(*arguments, **options)
            self._switch.call(kind)
            if kind == "fsync":  # which need not be real, since no power will be cut
                return self._unsynced.discard(os.fstat(arguments[0]).st_ino)
            result = real(*arguments, **options)
            if not options.get("dir_fd"):
                for path in _names_changed_by(kind, *arguments):
                    self._unsynced.add(Path(path).parent.stat().st_ino)
            return result

        return call

    def _open_file(self, path, mode="r", *arguments, **options):
        if not self._is_ours(path) or ("r" in mode and not self._reads_fail):
            return self._open(path, mode, *arguments, **options)
        if "opener" not in options:  # which goes through os.open
            self._switch.call("open")
        if mode != "wb":
            return self._open(path, mode, *arguments, **options)
        disk = self

        class File(io.FileIO):
            def write(self, data):
                disk._switch.call("write")
                disk._unsynced.add(os.fstat(self.fileno()).st_ino)
                return super().write(data)

        return io.BufferedWriter(File(path, mode, **options))


def _names_changed_by(kind, path, other=0, *_):
    match kind:
        case "rename" | "replace":
            return [path, other]
        case "link":
            return [other]
        case "open" if other & os.O_CREAT:
            return [path]
        case "mkdir":
            return [path]
        case "unlink" if Path(path).suffix not in (".tmp", ".safetensors"):  # those are litter
            return [path]
    return []


class FailingServer(TeamServer):
    """Its `switch` makes the writing of the workspaces' files fail."""

    def __init__(self, data, **popen_options):
        state = Path(f"{data}.switch")
        self.switch = Switch(state)
        self.program = ("-m", "support.failing_disk", str(data / "workspaces"), str(state))
        paths = filter(None, [str(TESTS), os.environ.get("PYTHONPATH")])
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        super().__init__(data, env=environment, **popen_options)


if __name__ == "__main__":
    from outboard.cli import main
    from outboard_server.service.jobs import runner

    runner._RETRY_SECONDS = 0.01  # so that a job's end is soon tried again
    FailingDisk(sys.argv[1], Switch(Path(sys.argv[2])), reads_fail=False)
    main(sys.argv[3:])
