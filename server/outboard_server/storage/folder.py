"""One workspace's folder: its snapshot, its checkpoints, and the tensor files that they share."""

import contextlib
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from outboard.errors import CheckpointNotFoundError, InvalidArgumentError, quoted, suggestion
from outboard_server.state.contents import Access, Image
from outboard_server.storage import files, images, manifests, packing, tensor_files
from outboard_server.storage.manifests import Document
from outboard_server.storage.packing import Ledger, Piece, Place

LABEL = "name"

_SNAPSHOT = "snapshot"
_CHECKPOINT_SUFFIX = ".checkpoint"


class Summary(NamedTuple):
    """What the server knows of a workspace without loading it."""

    nbytes: int
    grants: dict[str, Access]
    jobs: dict[str, bytes]  # the state of each, by its id


class Checkpoint(NamedTuple):
    sizes: dict[str, int]  # of the files that it keeps, its own too
    name: str = ""
    created: float = 0
    nbytes: int = 0  # of the workspace that it restores
    request: str = ""  # that made it, to tell a retry from a clash
    problem: str = ""  # if it cannot be read


class Folder:
    """Methods block, and must not overlap. Attributes may be read at any time.

    Reading raises `Unreadable`, and writing `OSError`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.summary = Summary(0, {}, {})
        self.checkpoints: Mapping[str, Checkpoint] = {}  # by file name
        self._snapshot_files: set[str] = set()
        self._ledger = Ledger()

    @property
    def checkpoint_bytes(self) -> int:
        return sum(_kept_by(self.checkpoints).values())

    def survey(self) -> tuple[Document, list[tensor_files.TensorFile]]:
        """Read the manifests and, if nothing is amiss, clear away what a crash has left."""
        with files.reading(self.path):
            found = sorted(self.path.glob(f"*{_CHECKPOINT_SUFFIX}"))
            self.checkpoints = {path.name: self._survey_checkpoint(path) for path in found}
        document, needed = manifests.read(path := self.path / _SNAPSHOT)
        with files.reading(path):
            jobs = images.job_states(document)
            self.summary = Summary(document["bytes"], document["grants"], jobs)
            self._snapshot_files = {file.name for file in needed}
            if not any(map(self._lacks, needed)):
                self._sweep()
        return document, needed

    def load(self) -> Image:
        document, needed = self.survey()
        with files.reading(self.path / _SNAPSHOT):
            return images.decode(document, self.path, needed, self._ledger)

    def save(
        self, path: str, image: Image, nbytes: int, relatives: Sequence["Folder"] = ()
    ) -> None:
        """Make the image the snapshot of the workspace `path`. It may share `relatives`' files."""
        document, pieces = images.encode(image)
        for piece in pieces:
            piece.place = self._ledger.find(piece)
        for relative in relatives:
            self._borrow(relative, [piece for piece in pieces if not piece.place])
        packing.displace(pieces, self._lacks)
        packing.compact(pieces, _kept_by(self.checkpoints))
        try:
            self._write(pieces)
            needed = packing.files_of(pieces)
            manifest = manifests.encode({"workspace": path, "bytes": nbytes} | document, needed)
            if not self._has_snapshot(manifest):
                files.replace(self.path / _SNAPSHOT, manifest)
            self._snapshot_files = {file.name for file in needed}
            files.sync(self.path)
        finally:
            self._sweep()
        self.summary = Summary(nbytes, dict(image.grants), images.job_states(document))
        self._ledger.forget_the_dead()
        for piece in pieces:
            assert piece.place
            self._ledger.note(piece.holder, piece.part, piece.place)

    def add_checkpoint(
        self, wanted: Checkpoint, image: Image, replace: bool, admit: Callable[[int], None]
    ) -> None:
        """Of the image that was saved last. `admit` may refuse the growth of `checkpoint_bytes`."""
        path = self._checkpoint_path(wanted.name)
        if taken := self.checkpoints.get(path.name):
            if wanted.request and taken.request == wanted.request:
                return
            if not replace:
                raise InvalidArgumentError(
                    f"there is a checkpoint {quoted(wanted.name)} already; choose another name, "
                    "or pass replace=True"
                )
        document, pieces = images.encode(Image(image.contents, image.history))
        for piece in pieces:
            piece.place = self._ledger.find(piece)
        needed, created = packing.files_of(pieces), time.time()
        about = {"name": wanted.name, "created": created, "request": wanted.request}
        manifest = manifests.encode(
            {"checkpoint": about, "bytes": wanted.nbytes} | document, needed
        )
        sizes = {file.name: file.size for file in needed} | {path.name: len(manifest)}
        checkpoints = {**self.checkpoints, path.name: wanted._replace(sizes=sizes, created=created)}
        admit(sum(_kept_by(checkpoints).values()) - self.checkpoint_bytes)
        files.replace(path, manifest)
        self._settle(checkpoints)

    def find_checkpoint(self, name: str) -> Checkpoint:
        if (checkpoint := self.checkpoints.get(self._checkpoint_path(name).name)) is None:
            hint = suggestion(name, (other.name for other in self.checkpoints.values()))
            raise CheckpointNotFoundError(f"there is no checkpoint {quoted(name)}{hint}")
        return checkpoint

    def load_checkpoint(self, name: str) -> Image:
        self.find_checkpoint(name)
        document, needed = manifests.read(path := self._checkpoint_path(name))
        with files.reading(path):
            return images.decode(document, self.path, needed, self._ledger)

    def delete_checkpoint(self, name: str) -> None:
        self.find_checkpoint(name)
        (path := self._checkpoint_path(name)).unlink(missing_ok=True)
        self._settle({file: kept for file, kept in self.checkpoints.items() if file != path.name})

    def _survey_checkpoint(self, path: Path) -> Checkpoint:
        try:
            document, needed = manifests.read(path)
            with files.reading(path):
                sizes = {file.name: file.size for file in needed} | {path.name: path.stat().st_size}
                about, nbytes = document["checkpoint"], document["bytes"]
                return Checkpoint(sizes, about["name"], about["created"], nbytes, about["request"])
        except files.Unreadable as problem:  # it might need any file that is here now
            present = self.path.glob(f"*{tensor_files.SUFFIX}")
            return Checkpoint({p.name: p.stat().st_size for p in present}, problem=str(problem))

    def _checkpoint_path(self, name: str) -> Path:
        return self.path / (files.disguise(name) + _CHECKPOINT_SUFFIX)

    def _settle(self, checkpoints: Mapping[str, Checkpoint]) -> None:
        self.checkpoints = checkpoints
        files.sync(self.path)
        self._sweep()

    def _borrow(self, relative: "Folder", pieces: Sequence[Piece]) -> None:
        """Link the files in which another workspace has these tensors, as a fork's origin does."""
        borrowed = [(piece, place) for piece in pieces if (place := relative._ledger.find(piece))]
        for name in {place.file.name for _, place in borrowed}:
            with contextlib.suppress(OSError):  # then we lack it, and write its tensors
                os.link(relative.path / name, self.path / name)
        for piece, place in borrowed:
            piece.place = place

    def _write(self, pieces: Sequence[Piece]) -> None:
        for batch in packing.batches(pieces):
            file = tensor_files.write(self.path, {piece.key: piece.source for piece in batch})
            for piece in batch:
                piece.place = Place(file, piece.key)
        if any(file.name not in self._snapshot_files for file in packing.files_of(pieces)):
            files.sync(self.path)  # before a manifest names them

    def _lacks(self, file: tensor_files.TensorFile) -> bool:
        return files.size_of(self.path / file.name) != file.size

    def _has_snapshot(self, manifest: bytes) -> bool:
        path = self.path / _SNAPSHOT
        return files.size_of(path) == len(manifest) and path.read_bytes() == manifest

    def _sweep(self) -> None:
        """Delete the files of ours that no manifest names. If that fails, the next sweep will."""
        needed = self._snapshot_files.union(_kept_by(self.checkpoints))
        with contextlib.suppress(OSError):
            if litter := [p for p in self.path.iterdir() if p.name not in needed and _is_ours(p)]:
                files.sync(self.path)  # or a power cut could bring back a manifest that needs them
                for path in litter:
                    path.unlink()


def _kept_by(checkpoints: Mapping[str, Checkpoint]) -> dict[str, int]:
    return {name: size for each in checkpoints.values() for name, size in each.sizes.items()}


def _is_ours(path: Path) -> bool:
    return manifests.is_tensor_file(path.name) or path.suffix == ".tmp"
