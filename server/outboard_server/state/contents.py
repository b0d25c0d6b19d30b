"""All that a workspace holds and a snapshot keeps."""

import copy
import functools
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from outboard_server.execution.residency import Stored
from outboard_server.graph.digests import digest_of
from outboard_server.models.model import Model
from outboard_server.state.history import History
from outboard_server.state.receipts import Lane
from outboard_server.state.streams import StreamKey

Access = Literal["read", "write"]


@dataclass(frozen=True)
class SavedFunction:
    """As its client sent it."""

    interface: bytes
    arrays: list[np.ndarray]  # the serialized graph, then its constants

    @functools.cached_property
    def version(self) -> bytes:
        return digest_of(self.interface, self.arrays)


class JobRecord(NamedTuple):
    """A job as far as it has got. Only the jobs' own code looks inside. Replace it to change it."""

    state: bytes
    tensors: tuple[Stored, ...]


@dataclass
class Contents:
    """What a fork or a checkpoint takes. No value in these dicts ever changes."""

    blobs: dict[str, Stored] = field(default_factory=dict)
    streams: dict[StreamKey, Stored] = field(default_factory=dict)
    saved_functions: dict[str, SavedFunction] = field(default_factory=dict)
    models: dict[str, Model] = field(default_factory=dict)

    def copy(self) -> "Contents":
        """Shares all memory, until either side writes."""
        for tensor in (*self.blobs.values(), *self.streams.values()):
            tensor.is_shared = True
        parts = self.blobs, self.streams, self.saved_functions, self.models
        return Contents(*map(copy.copy, parts))  # type: ignore[arg-type]


@dataclass
class Image:
    """A whole workspace at one moment."""

    contents: Contents = field(default_factory=Contents)
    history: History = field(default_factory=History)
    grants: dict[str, Access] = field(default_factory=dict)  # by user
    jobs: dict[str, JobRecord] = field(default_factory=dict)
    lanes: dict[str, Lane] = field(default_factory=dict)
    device: str = ""  # if its owner has named one
