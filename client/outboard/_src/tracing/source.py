"""Finds the user's line, so that an error on the server can name it."""

import os
import sys
from pathlib import Path
from types import FrameType

import outboard_protocol

_PACKAGES = (Path(__file__).parents[2], Path(outboard_protocol.__file__).parent)
OUR_FOLDERS = tuple(f"{folder}{os.sep}" for folder in _PACKAGES)


def user_line() -> str:
    """Return a place such as "train.py:14". The file's path never leaves this machine."""
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_code.co_filename.startswith(OUR_FOLDERS) or is_numerical_library(frame)
    ):
        frame = frame.f_back
    name = frame.f_code.co_filename.rpartition(os.sep)[2]
    return f"{name.encode(errors='replace').decode()}:{frame.f_lineno}"


def is_numerical_library(frame: FrameType) -> bool:
    """Whether the frame runs code of NumPy's or SciPy's, to which a user has passed a tensor."""
    return frame.f_globals.get("__name__", "").startswith(("numpy.", "scipy."))
