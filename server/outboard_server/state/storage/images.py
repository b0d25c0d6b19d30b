"""Turns an image into a manifest's document and tensors, and back.

Every field is spelled out, so that renaming or reordering a class's cannot change the format.
"""

import base64
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from outboard_kernels.program import Spec
from outboard_protocol.graph import EncodedGraph
from outboard_protocol.v1.models_pb2 import ModelDescription
from outboard_server.compiler.onnx.model import Model
from outboard_server.compiler.primitives import RandomStream
from outboard_server.execution.residency import ManagedTensor
from outboard_server.state.contents import Contents, Image, JobRecord, SavedFunction
from outboard_server.state.history import History
from outboard_server.state.receipts import Receipt, SavedSequence
from outboard_server.state.storage import tensor_files
from outboard_server.state.storage.manifests import Document
from outboard_server.state.storage.packing import Ledger, Piece, Place
from outboard_server.state.storage.tensor_files import Source, TensorFile


def encode(image: Image) -> tuple[Document, list[Piece]]:
    """The document has a piece wherever a reference to a tensor will be."""
    encoder = _Encoder()
    return encoder.image(image), list(encoder.pieces.values())


def decode(document: Document, folder: Path, files: Sequence[TensorFile], ledger: Ledger) -> Image:
    """Reads and verifies the tensors, and tells the ledger where they came from."""
    keys = defaultdict(set)
    for name, key in _references(document):
        keys[name].add(key)
    found = {
        (file.name, key): (array, Place(file, key))
        for file in files
        for key, array in tensor_files.read(folder, file, keys[file.name]).items()
    }
    return _Decoder(found, ledger).image(document)


def job_states(document: Document) -> dict[str, bytes]:
    return {name: base64.b64decode(job["state"]) for name, job in document["jobs"].items()}


def history_in(document: Document) -> History:
    history = document["history"]
    return History(
        identity=history["identity"],
        epoch=history["era"],
        revision=history["revision"],
        ended_epochs=history["ended_eras"],
    )


def bare_sequences_in(document: Document) -> dict[str, SavedSequence]:
    """Which calls have been applied, without their outputs."""
    return {
        name: SavedSequence(
            sequence["acknowledged"],
            {r["call"]: Receipt(r["runs"], None) for r in sequence["receipts"]},
        )
        for name, sequence in document["lanes"].items()
    }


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
            "blobs": {
                name: self._piece(blob, "", f"blob/{name}", Source(blob.spec, blob.read))
                for name, blob in contents.blobs.items()
            },
            "streams": [
                {
                    "owner": owner,
                    "seed": stream.seed,
                    "occurrence": stream.occurrence,
                    "state": self._stored("stream", state),
                }
                for (owner, stream), state in contents.streams.items()
            ],
            "functions": {name: self._function(f) for name, f in contents.saved_functions.items()},
            "models": {name: self._model(model) for name, model in contents.models.items()},
            "jobs": {name: self._job(job) for name, job in image.jobs.items()},
            "lanes": {name: self._sequence(sequence) for name, sequence in image.sequences.items()},
        }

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
        return {"state": _text(job.state), "tensors": [self._stored("job", t) for t in job.tensors]}

    def _sequence(self, sequence: SavedSequence) -> Document:
        receipts = [self._receipt(number, receipt) for number, receipt in sequence.receipts.items()]
        return {"acknowledged": sequence.acknowledged, "receipts": receipts}

    def _receipt(self, number: int, receipt: Receipt) -> Document:
        outputs = None
        if receipt.outputs is not None:
            outputs = [self._stored("output", tensor) for tensor in receipt.outputs]
        return {"call": number, "runs": receipt.runs, "outputs": outputs}

    def _stored(self, kind: str, tensor: ManagedTensor) -> Piece:
        return self._piece(tensor, "", self._key(kind), Source(tensor.spec, tensor.read))

    def _array(self, kind: str, array: np.ndarray) -> Piece:
        return self._piece(array, "", self._key(kind), _source(array))

    def _bytes(self, model: Model, part: str, data: bytes) -> Piece:
        """Bytes have no weak references, so their model stands in for them."""
        return self._piece(model, part, self._key("model"), _source(np.frombuffer(data, np.uint8)))

    def _key(self, kind: str) -> str:
        return f"{kind}/{len(self.pieces)}"

    def _piece(self, holder: object, part: str, key: str, source: Source) -> Piece:
        return self.pieces.setdefault((id(holder), part), Piece(holder, part, key, source))


class _Decoder:
    def __init__(self, found: dict[Any, tuple[np.ndarray, Place]], ledger: Ledger) -> None:
        self._found = found
        self._ledger = ledger
        self._tensors: dict[Place, ManagedTensor] = {}

    def image(self, document: Document) -> Image:
        contents = Contents(
            blobs={name: self._stored(blob) for name, blob in document["blobs"].items()},
            streams={
                (s["owner"], RandomStream(s["seed"], s["occurrence"])): self._stored(s["state"])
                for s in document["streams"]
            },
            saved_functions={name: self._function(f) for name, f in document["functions"].items()},
            models={name: self._model(model) for name, model in document["models"].items()},
        )
        return Image(
            contents=contents,
            history=history_in(document),
            grants=document["grants"],
            jobs={name: self._job(job) for name, job in document["jobs"].items()},
            sequences={
                name: self._sequence(sequence) for name, sequence in document["lanes"].items()
            },
            device=document["device"],
            client=document.get("client", ""),
        )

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

    def _job(self, entry: Document) -> JobRecord:
        tensors = tuple(map(self._stored, entry["tensors"]))
        return JobRecord(state=base64.b64decode(entry["state"]), tensors=tensors)

    def _sequence(self, entry: Document) -> SavedSequence:
        receipts = {
            r["call"]: Receipt(r["runs"], r["outputs"] and list(map(self._stored, r["outputs"])))
            for r in entry["receipts"]
        }
        return SavedSequence(acknowledged=entry["acknowledged"], receipts=receipts)

    def _stored(self, reference: list[str]) -> ManagedTensor:
        array, place = self._found[tuple(reference)]
        if (tensor := self._tensors.get(place)) is None:
            tensor = self._tensors[place] = ManagedTensor(array)
            tensor.is_shared = True  # with the ledger, which takes it for unchanged
            self._ledger.note(tensor, "", place)
        return tensor

    def _array(self, reference: list[str]) -> np.ndarray:
        array, place = self._found[tuple(reference)]
        self._ledger.note(array, "", place)
        return array


def _source(array: np.ndarray) -> Source:
    return Source(Spec(array.dtype, array.shape), lambda: array)


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()
