"""Digests, by which graphs are told apart."""

import hashlib
from collections.abc import Sequence

import numpy as np


def digest_of(message: bytes | memoryview, arrays: Sequence[np.ndarray]) -> bytes:
    """Return the SHA-256 of a serialized message and of the arrays that go with it."""
    digest = hashlib.sha256(f"{len(message)} {[(a.dtype, a.shape) for a in arrays]}".encode())
    digest.update(message)
    for array in arrays:
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.digest()
