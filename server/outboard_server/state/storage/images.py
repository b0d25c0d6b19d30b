"""Turns an image into a manifest's document and tensors, and back.

Every field is spelled out, so that renaming or reordering a class's cannot change the format.
"""

import base64
import hashlib
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from outboard_kernels.program import Spec
from outboard_protocol.graph import EncodedGraph
from outboard_protocol.v1.models_pb2 import ModelDescription
from outboard_server.compiler.onnx.model import Model
from outboard_server.compiler.primitives import RandomStream
from outboard_server.execution.quotas.budget import Tag, Tags
from outboard_server.execution.residency import ManagedTensor
from outboard_server.state import tags
from outboard_server.state.contents import Contents, Image, JobRecord, SavedFunction
from outboard_server.state.history import History
from outboard_server.state.receipts import Receipt, SavedSequence
from outboard_server.state.storage import tensor_files
from outboard_server.state.storage.manifests import Document
from outboard_server.state.storage.packing import Ledger, Piece, Place
from outboard_server.state.storage.tensor_files import Source, TensorFile


def encode(image: Image) -> tuple[Document, list[Piece]]:
    """Return a document and its tensors. A piece stands wherever a tensor's reference will be."""
    encoder = _Encoder()
    return encoder.image(image), list(encoder.pieces.values())


def decode(
    document: Document,
    folder: Path,
    files: Sequence[TensorFile],
    ledger: Ledger,
    to_tag: Container[object],
) -> Image:
    """Read and verify a document's tensors, and record in the ledger where they came from.

    The blobs with the serials `to_tag` are tagged. Those that are in memory are only verified.
    """
    by_name, serials = {file.name: file for file in files}, serials_of(document)
    known, keys = {}, defaultdict(set)
    for name, (file_name, key) in document["blobs"].items():
        if serials[name] in to_tag and (tensor := tags.find(serials[name])):
            known[file_name, key] = tensor
            ledger.note(tensor.version, "", Place(by_name[file_name], key))
    for name, key in _references(document):
        if (name, key) not in known:
            keys[name].add(key)
    found = {
        (file.name, key): (array, Place(file, key))
        for file in files
        for key, array in tensor_files.read(folder, file, keys[file.name]).items()
    }
    image = _Decoder(found, known, ledger).image(document)
    for name, blob in (blobs := image.contents.blobs).items():
        blob.version.serial = serials[name]
        if serials[name] in to_tag:
            blobs[name] = tags.tagged(blob)
    return image


def serials_of(document: Document) -> dict[str, int]:
    serials = document.get("serials", {})
    return {name: serials.get(name) or _serial_at(at) for name, at in document["blobs"].items()}


def tags_of(document: Document) -> Tags:
    sizes = document.get("shared", {})
    return Counter(Tag(document["serials"][name], nbytes) for name, nbytes in sizes.items())


def shared_alone(document: Document, files: Sequence[TensorFile]) -> dict[int, Place]:
    """Return, by serial, the places of the shared blobs that have a file to themselves."""
    by_name, places = {file.name: file for file in files}, {}
    for name, nbytes in document.get("shared", {}).items():
        file_name, key = document["blobs"][name]
        if (file := by_name[file_name]).data_bytes == nbytes:
            places[document["serials"][name]] = Place(file, key)
    return places


def outline(document: Document) -> Image:
    """Return the part of a document's image that needs no tensor to be read."""
    saved = document["history"]
    history = History(
        identity=saved["identity"],
        epoch=saved["era"],
        revision=saved["revision"],
        ended_epochs=saved["ended_eras"],
    )
    image = Image(history=history, grants=dict(document["grants"]))
    image.device, image.client = document["device"], document.get("client", "")
    for name, job in document["jobs"].items():
        image.jobs[name] = JobRecord(state=base64.b64decode(job["state"]), tensors=())
    for name, entry in document["lanes"].items():
        receipts = {r["call"]: Receipt(r["runs"], None) for r in entry["receipts"]}
        image.sequences[name] = SavedSequence(acknowledged=entry["acknowledged"], receipts=receipts)
    return image


def _references(document: Document) -> Iterator[list[str]]:
    yield from document["blobs"].values()
    yield from (stream["state"] for stream in document["streams"])
    for function in document["functions"].values():
        yield from (function["graph"], *function["constants"])
    for model in document["models"].values():
        yield from (model["skeleton"], model["graph"], *model["constants"])
    for job in document["jobs"].values():
        yield from job["tensors"]
    for sequence in document["lanes"].values():
        for receipt in sequence["receipts"]:
            yield from receipt["outputs"] or ()


class _Encoder:
    def __init__(self) -> None:
        self.pieces: dict[tuple[int, str], Piece] = {}

    def image(self, image: Image) -> Document:
        contents, history = image.contents, image.history
        return {
            "device": image.device,
            **({"client": image.client} if image.client else {}),
            "grants": image.grants,
            "history": {
                "identity": history.identity,
                "era": history.epoch,
                "revision": history.revision,
                "ended_eras": history.ended_epochs,
            },
            "blobs": {name: self._blob(name, blob) for name, blob in contents.blobs.items()},
            "serials": {name: blob.version.serial for name, blob in contents.blobs.items()},
            "shared": {name: blob.nbytes for name, blob in contents.blobs.items() if blob.tag},
            "streams": [
                {
                    "owner": owner,
                    "seed": stream.seed,
                    "occurrence": stream.occurrence,
                    "state": self._tensor("stream", state),
                }
                for (owner, stream), state in contents.streams.items()
            ],
            "functions": {name: self._function(f) for name, f in contents.saved_functions.items()},
            "models": {name: self._model(model) for name, model in contents.models.items()},
            "jobs": {name: self._job(job) for name, job in image.jobs.items()},
            "lanes": {name: self._sequence(sequence) for name, sequence in image.sequences.items()},
        }

    def _blob(self, name: str, blob: ManagedTensor) -> Piece:
        piece = self._piece(blob.version, "", f"blob/{name}", Source(blob.spec, blob.read))
        piece.serial = blob.version.serial if blob.tag else None
        return piece

    def _function(self, function: SavedFunction) -> Document:
        graph, *constants = (self._array("function", array) for array in function.arrays)
        return {"interface": _text(function.interface), "graph": graph, "constants": constants}

    def _model(self, model: Model) -> Document:
        return {
            "description": _text(model.description.SerializeToString(deterministic=True)),
            "skeleton": self._bytes(model, "skeleton", model.skeleton),
            "graph": self._bytes(model, "graph", model.graph.serialized),
            "constants": [self._array("model", array) for array in model.graph.constants],
        }

    def _job(self, job: JobRecord) -> Document:
        return {"state": _text(job.state), "tensors": [self._tensor("job", t) for t in job.tensors]}

    def _sequence(self, sequence: SavedSequence) -> Document:
        receipts = [self._receipt(number, receipt) for number, receipt in sequence.receipts.items()]
        return {"acknowledged": sequence.acknowledged, "receipts": receipts}

    def _receipt(self, number: int, receipt: Receipt) -> Document:
        outputs = None
        if receipt.outputs is not None:
            outputs = [self._tensor("output", tensor) for tensor in receipt.outputs]
        return {"call": number, "runs": receipt.runs, "outputs": outputs}

    def _tensor(self, kind: str, tensor: ManagedTensor) -> Piece:
        return self._piece(tensor.version, "", self._key(kind), Source(tensor.spec, tensor.read))

    def _array(self, kind: str, array: np.ndarray) -> Piece:
        return self._piece(array, "", self._key(kind), _source(array))

    def _bytes(self, model: Model, part: str, data: bytes) -> Piece:
        """Return a piece for bytes. They allow no weak reference, so their model is the holder."""
        return self._piece(model, part, self._key("model"), _source(np.frombuffer(data, np.uint8)))

    def _key(self, kind: str) -> str:
        return f"{kind}/{len(self.pieces)}"

    def _piece(self, holder: object, part: str, key: str, source: Source) -> Piece:
        return self.pieces.setdefault((id(holder), part), Piece(holder, part, key, source))


class _Decoder:
    def __init__(
        self,
        found: dict[Any, tuple[np.ndarray, Place]],
        known: dict[Any, ManagedTensor],
        ledger: Ledger,
    ) -> None:
        self._found = found
        self._ledger = ledger
        self._tensors = known  # by reference

    def image(self, document: Document) -> Image:
        image = outline(document)
        image.contents = Contents(
            blobs={name: self._tensor(blob) for name, blob in document["blobs"].items()},
            streams={
                (s["owner"], RandomStream(s["seed"], s["occurrence"])): self._tensor(s["state"])
                for s in document["streams"]
            },
            saved_functions={name: self._function(f) for name, f in document["functions"].items()},
            models={name: self._model(model) for name, model in document["models"].items()},
        )
        for name, job in document["jobs"].items():
            tensors = tuple(map(self._tensor, job["tensors"]))
            image.jobs[name] = image.jobs[name]._replace(tensors=tensors)
        for name, sequence in document["lanes"].items():
            for entry in sequence["receipts"]:
                outputs = entry["outputs"] and list(map(self._tensor, entry["outputs"]))
                image.sequences[name].receipts[entry["call"]] = Receipt(entry["runs"], outputs)
        return image

    def _function(self, entry: Document) -> SavedFunction:
        arrays = list(map(self._array, [entry["graph"], *entry["constants"]]))
        return SavedFunction(interface=base64.b64decode(entry["interface"]), arrays=arrays)

    def _model(self, entry: Document) -> Model:
        graph, graph_place = self._found[tuple(entry["graph"])]
        skeleton, skeleton_place = self._found[tuple(entry["skeleton"])]
        model = Model(
            description=ModelDescription.FromString(base64.b64decode(entry["description"])),
            graph=EncodedGraph(graph.tobytes(), list(map(self._array, entry["constants"]))),
            skeleton=skeleton.tobytes(),
        )
        self._ledger.note(model, "graph", graph_place)
        self._ledger.note(model, "skeleton", skeleton_place)
        return model

    def _tensor(self, reference: list[str]) -> ManagedTensor:
        if (tensor := self._tensors.get(key := tuple(reference))) is None:
            array, place = self._found[key]
            tensor = self._tensors[key] = ManagedTensor(array)
            self._ledger.note(tensor.version, "", place)
        else:
            tensor.share()  # It has two names, and a write to one must not change the other.
        return tensor

    def _array(self, reference: list[str]) -> np.ndarray:
        array, place = self._found[tuple(reference)]
        self._ledger.note(array, "", place)
        return array


def _serial_at(reference: list[str]) -> int:
    """Return a serial for a blob that was stored without one. Its file's name is never reused."""
    return int.from_bytes(hashlib.sha256("/".join(reference).encode()).digest()[:7])


def _source(array: np.ndarray) -> Source:
    return Source(Spec(array.dtype, array.shape), lambda: array)


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()
