"""Finds the user's line behind an operator. This runs for each one, so it must be quick."""

import functools
import os
import sys
import sysconfig
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch

from outboard._src.tracing.source import OUR_FOLDERS

_LIBRARIES = (
    *OUR_FOLDERS,
    f"{Path(torch.__file__).parent}{os.sep}",
    f"{sysconfig.get_path('stdlib')}{os.sep}",
    "<frozen ",
    "<eval_with_key>",  # the code of a graph that Dynamo has made
)


class Line(NamedTuple):
    path: str
    number: int

    def __str__(self) -> str:
        """Return a place such as "train.py:14". The file's path never leaves this machine."""
        name = self.path.rpartition(os.sep)[2]
        return f"{name.encode(errors='replace').decode()}:{self.number}"


# An object for each instruction would be more work for the garbage collector.
_shared_line = functools.lru_cache(4096)(Line)


def current(skipped: int = 1) -> Line:
    """Return the innermost line that is in no installed library, or else the outermost of all.

    Looking at a frame takes time, so those that are known to be ours may be `skipped`.
    """
    frame: FrameType = sys._getframe(skipped)
    while _is_library(path := frame.f_code.co_filename) and (caller := frame.f_back):
        frame = caller
    return _shared_line(path, frame.f_lineno)


@functools.lru_cache(4096)
def _is_library(path: str) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)
    return is_installed or path.startswith(_LIBRARIES)
