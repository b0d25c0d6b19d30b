"""Creates the blobs of a layer or the like, unless an earlier run of the script has."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from outboard._src import ops
from outboard._src.tracing.trace import current_trace
from outboard._src.workspace import Workspace
from outboard_protocol.errors import InvalidArgumentError, ShapeError, TracingError, quoted


class Initial(NamedTuple):
    shape: tuple[int, ...]
    make: Callable[[tuple[int, ...]], Any] = ops.zeros
    dtype: type[np.generic] = np.float32


def create_or_resume(ws: Workspace, owner: str, blobs: Mapping[str, Initial]) -> bool:
    """Create the blobs, or return True if they are there already. None is ever overwritten."""
    require_untraced(owner)
    found = ws._remote.blobs(list(blobs))
    for name, spec in found.items():
        require_shape(owner, name, spec.shape, blobs[name].shape)
    if missing := [name for name in blobs if name not in found]:
        if found:
            raise partial_state(owner, next(iter(found)), missing[0])

        @ws.function
        def create() -> None:
            for name, (shape, make, dtype) in blobs.items():
                ws[name] = ops.astype(make(shape), dtype)

        create()
    return not missing


def require_untraced(owner: str) -> None:
    if current_trace():
        raise TracingError(f"make {owner} outside the function that uses it")


def require_shape(owner: str, blob: str, found: tuple[int, ...], needed: tuple[int, ...]) -> None:
    if found != needed:
        raise ShapeError(
            f"{owner} needs {quoted(blob)} to have the shape {list(needed)}, and "
            f"the workspace's has {list(found)}; choose another name, or delete the blob"
        )


def partial_state(owner: str, found: str, missing: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"the workspace has {quoted(found)} of {owner} but not "
        f"{quoted(missing)}; choose another name, feed that, or delete the rest"
    )
