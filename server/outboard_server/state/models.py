"""A workspace's models, and the changes that add and delete them."""

from collections.abc import Mapping

import numpy as np

from outboard_protocol.errors import InvalidArgumentError, ModelNotFoundError, quoted, suggestion
from outboard_protocol.optimizer_blobs import parameter_of
from outboard_server.compiler.onnx.model import Model
from outboard_server.state.changes import Change, feeding
from outboard_server.state.contents import Contents


def find(contents: Contents, name: str) -> Model:
    if (model := contents.models.get(name)) is None:
        hint = suggestion(name, list(contents.models))
        raise ModelNotFoundError(f"there is no model {quoted(name)}{hint}")
    return model


def adding(
    contents: Contents, name: str, model: Model, blobs: Mapping[str, np.ndarray], replace: bool
) -> Change:
    old = contents.models.get(name)
    if not replace:
        if old and _digests(old) == _digests(model):
            return Change(is_revision=False)
        if old or blobs.keys() & contents.blobs.keys():
            taken = "another model" if old else "blobs that the model would overwrite"
            raise InvalidArgumentError(
                f"the name {quoted(name)} is taken by {taken}; choose another, or ask to replace"
            )
    gone = set(old.description.blobs if old else ())
    if replace:
        gone |= _optimizer_state(contents, gone | blobs.keys())
    deleted = dict.fromkeys(gone & contents.blobs.keys())
    return Change(blobs={**deleted, **feeding(blobs).blobs}, models={name: model})


def deleting(contents: Contents, name: str) -> Change:
    gone = set(find(contents, name).description.blobs)
    gone |= _optimizer_state(contents, gone)
    return Change(blobs=dict.fromkeys(gone & contents.blobs.keys()), models={name: None})


def _digests(model: Model) -> tuple[bytes, bytes]:
    return model.description.file_digest, model.description.external_digest


def _optimizer_state(contents: Contents, weights: set[str]) -> set[str]:
    """Return the optimizers' blobs for these weights, which are useless without them."""
    state = {blob for blob in contents.blobs if parameter_of(blob) in weights}
    return state.difference(*(model.description.blobs for model in contents.models.values()))
