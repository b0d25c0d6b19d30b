"""Creates the blobs of a layer or an optimizer, unless an earlier run of the script has."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from outboard import ops
from outboard.errors import InvalidArgumentError, ShapeError, TracingError, quoted
from outboard.tracing.trace import current_trace
from outboard.workspace import Workspace


class Initial(NamedTuple):
    shape: tuple[int, ...]
    make: Callable[[tuple[int, ...]], Any] = ops.zeros
    dtype: Any = np.float32


def create_or_resume(ws: Workspace, owner: str, blobs: Mapping[str, Initial]) -> bool:
    """True if the blobs were there. Blobs that exist are never overwritten."""
    if current_trace():
        raise TracingError(f"make {owner} outside the function that uses it")
    found = ws._remote.blobs(list(blobs))
    for name, spec in found.items():
        if spec.shape != blobs[name].shape:
            raise ShapeError(
                f"{owner} needs {quoted(name)} to have the shape {list(blobs[name].shape)}, and "
                f"the workspace's has {list(spec.shape)}; choose another name, or delete the blob"
            )
    if missing := [name for name in blobs if name not in found]:
        if found:
            raise InvalidArgumentError(
                f"the workspace has {quoted(next(iter(found)))} of {owner} but not "
                f"{quoted(missing[0])}; choose another name, feed that, or delete the rest"
            )

        @ws.function
        def create() -> None:
            for name, (shape, make, dtype) in blobs.items():
                ws[name] = ops.astype(make(shape), dtype)

        create()
    return not missing
