"""A workspace's models. The caller keeps changes to one at a time, as for its blobs."""

from collections.abc import Iterable, Mapping

import numpy as np

from outboard.errors import InvalidArgumentError, ModelNotFoundError, quoted, suggestion
from outboard.optim.records import parameter_of
from outboard_server.models.model import Model
from outboard_server.state.workspace import Workspace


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
    if replace:
        _delete_optimizer_state(workspace, {*blobs, *(old.description.blobs if old else ())})
    workspace.note_change()


def delete(workspace: Workspace, name: str) -> None:
    blobs = set(find(workspace, name).description.blobs)
    _delete_blobs(workspace, blobs)
    _delete_optimizer_state(workspace, blobs)
    del workspace.models[name]
    workspace.note_change()


def _digests(model: Model) -> tuple[bytes, bytes]:
    return model.description.file_digest, model.description.external_digest


def _delete_optimizer_state(workspace: Workspace, weights: set[str]) -> None:
    """Moments and counters describe the training of weights that are gone."""
    state = {blob for blob in workspace.specs() if parameter_of(blob) in weights}
    of_models = (model.description.blobs for model in workspace.models.values())
    _delete_blobs(workspace, state.difference(*of_models))


def _delete_blobs(workspace: Workspace, blobs: Iterable[str]) -> None:
    for blob in workspace.specs().keys() & set(blobs):
        workspace.delete(blob)
