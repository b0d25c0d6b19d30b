"""Remembers which tensors are on disk, and decides which files the others go into."""

import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from outboard_server.state.storage.tensor_files import Source, TensorFile

# Tensors share a file, and so an fsync, up to these bounds.
_FILE_BYTES = 32 << 20
_TENSORS_PER_FILE = 4096
# Saves that each add a little leave small files, which are merged when there are too many.
_SMALL_FILE_BYTES = 128 << 10
_MAX_SMALL_FILES = 32
# A shared tensor of this size is written to a file by itself, which a fork can link without
# keeping other tensors on disk. A smaller one would not fill a block of the disk.
_MIN_BYTES_ALONE = 4096


class Place(NamedTuple):
    file: TensorFile
    key: str


@dataclass(slots=True)
class Piece:
    """A tensor of an image. It is the same tensor for as long as `holder` is the same object."""

    holder: object
    part: str  # which of the holder's tensors it is, if that has several
    key: str  # its name in a file that it is written to
    source: Source
    place: Place | None = None
    serial: int | None = None  # of its value, if other workspaces may have that too
    is_displaced: bool = False  # whether it had a place, and so has outlasted a save

    @property
    def goes_alone(self) -> bool:
        return self.serial is not None and self.source.spec.nbytes >= _MIN_BYTES_ALONE

    @property
    def reference(self) -> list[str]:
        """The file and key by which a manifest refers to the tensor."""
        assert self.place
        return [self.place.file.name, self.place.key]


class Ledger:
    """Records where tensors have been written, without keeping any of them alive."""

    def __init__(self) -> None:
        self._entries: dict[tuple[int, str], tuple[weakref.ref[object], Place]] = {}

    def find(self, piece: Piece) -> Place | None:
        entry = self._entries.get((id(piece.holder), piece.part))
        return entry[1] if entry and entry[0]() is piece.holder else None

    def note(self, holder: object, part: str, place: Place) -> None:
        self._entries[id(holder), part] = weakref.ref(holder), place

    def prune(self) -> None:
        self._entries = {k: entry for k, entry in self._entries.items() if entry[0]() is not None}


def files_of(pieces: Sequence[Piece]) -> set[TensorFile]:
    return {piece.place.file for piece in pieces if piece.place}


def displace(pieces: Sequence[Piece], is_unfit: Callable[[TensorFile], bool]) -> None:
    """Clear the place of each piece in an unfit file, so that it is written again."""
    unfit = set(filter(is_unfit, files_of(pieces)))
    for piece in pieces:
        if piece.place and piece.place.file in unfit:
            piece.place, piece.is_displaced = None, True


def compact(pieces: Sequence[Piece], kept_anyway: Collection[str]) -> None:
    """Displace the pieces of files that are mostly stale, and of small files if there are many.

    Small files that a fork or a checkpoint has `kept_anyway` are not merged. Stale ones get no such
    exemption, since the other may be deleted while this workspace is not being saved.
    """
    live: Counter[TensorFile] = Counter()
    for piece in pieces:
        if piece.place:
            live[piece.place.file] += piece.source.spec.nbytes
    wasteful = {file for file, nbytes in live.items() if 2 * nbytes < file.data_bytes}
    alone = files_of([piece for piece in pieces if piece.goes_alone])
    mergeable = (file for file in live.keys() - alone if file.name not in kept_anyway)
    if len(small := {f for f in mergeable if f.size < _SMALL_FILE_BYTES}) > _MAX_SMALL_FILES:
        wasteful |= small
    displace(pieces, wasteful.__contains__)


def batches(pieces: Sequence[Piece]) -> Iterator[list[Piece]]:
    """Group the pieces that have no place into files. A large piece gets a file to itself.

    Displaced pieces, such as frozen weights, stay apart from new ones. Otherwise their file would
    be stale again at the next save, and each checkpoint would have a copy of them.
    """
    unplaced = [piece for piece in pieces if not piece.place]
    yield from _packed([piece for piece in unplaced if piece.is_displaced])
    yield from _packed([piece for piece in unplaced if not piece.is_displaced])


def _packed(pieces: Sequence[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    nbytes = 0
    for piece in sorted(pieces, key=lambda piece: piece.source.spec.nbytes):
        nbytes += piece.source.spec.nbytes
        if batch and (nbytes > _FILE_BYTES or len(batch) == _TENSORS_PER_FILE):
            yield batch
            batch, nbytes = [], piece.source.spec.nbytes
        batch.append(piece)
    if batch:
        yield batch
