"""A workspace's models. The caller keeps changes to one at a time, as for its blobs."""

from collections.abc import Iterable, Mapping

import numpy as np

from outboard.errors import InvalidArgumentError, ModelNotFoundError, quoted, suggestion
from outboard_server.models.model import Model
from outboard_server.runtime.workspace import Workspace


def find(workspace: Workspace, name: str) -> Model:
    if (model := workspace.models.get(name)) is None:
        hint = suggestion(name, list(workspace.models))
        raise ModelNotFoundError(f"there is no model {quoted(name)}{hint}")
    return model


def add(
    workspace: Workspace, name: str, model: Model, blobs: Mapping[str, np.ndarray], replace: bool
) -> None:
    old = workspace.models.get(name)
    if not replace:
        if old and _digests(old) == _digests(model):
            return
        if old or blobs.keys() & workspace.specs().keys():
            taken = "another model" if old else "blobs that the model would overwrite"
            raise InvalidArgumentError(
                f"the name {quoted(name)} is taken by {taken}; choose another, or ask to replace"
            )
    constants = sum(array.nbytes for array in model.graph.constants)
    workspace.require_room(
        len(model.skeleton) + len(model.graph.serialized) + constants, "the model"
    )
    workspace.feed_together(blobs)
    workspace.models[name] = model
    if old:
        _delete_blobs(workspace, set(old.description.blobs) - blobs.keys())
    workspace.note_change()


def delete(workspace: Workspace, name: str) -> None:
    _delete_blobs(workspace, find(workspace, name).description.blobs)
    del workspace.models[name]
    workspace.note_change()


def _digests(model: Model) -> tuple[bytes, bytes]:
    return model.description.file_digest, model.description.external_digest


def _delete_blobs(workspace: Workspace, blobs: Iterable[str]) -> None:
    for blob in workspace.specs().keys() & set(blobs):
        workspace.delete(blob)
