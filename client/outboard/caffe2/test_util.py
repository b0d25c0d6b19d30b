"""The base class and the helpers that Caffe2's unit tests use."""

import unittest
from collections.abc import Iterable

import numpy as np
from numpy.typing import DTypeLike

from outboard.caffe2 import core, workspace


class TestCase(unittest.TestCase):
    """A test case in which each test starts and ends with an empty workspace."""

    def setUp(self) -> None:
        workspace.ResetWorkspace()

    def tearDown(self) -> None:
        workspace.ResetWorkspace()


def rand_array(*dims: int) -> np.ndarray:
    """Return a float32 array that is uniform in [-0.5, 0.5)."""
    return np.asarray(np.random.rand(*dims) - 0.5, np.float32)


def randBlob(name: str, type: DTypeLike, *dims: int, offset: float = 0.0) -> None:
    """Feed a blob that is uniform in [offset, offset + 1)."""
    workspace.FeedBlob(name, np.asarray(np.random.rand(*dims) + offset, type))


def randBlobFloat32(name: str, *dims: int, offset: float = 0.0) -> None:
    randBlob(name, np.float32, *dims, offset=offset)


def randBlobsFloat32(names: Iterable[str], *dims: int, offset: float = 0.0) -> None:
    for name in names:
        randBlobFloat32(name, *dims, offset=offset)


def numOps(net: core.Net) -> int:
    return len(net.Proto().op)


def str_compare(a: str | bytes, b: str | bytes, encoding: str = "utf8") -> bool:
    first, second = (text.decode(encoding) if isinstance(text, bytes) else text for text in (a, b))
    return first == second
