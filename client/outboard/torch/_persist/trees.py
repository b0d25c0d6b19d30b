"""Writes a state dict as JSON, which names a blob for each of its tensors on the device.

This is stored data: see docs/reference/stored-format.md.
"""

import base64
import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from outboard.torch._lazy import dtypes
from outboard.torch._tensors.tensor import RemoteTensor
from outboard_protocol.errors import UnsupportedError, quoted

_MAPPINGS: dict[str, Any] = {"counter": Counter, "dict": dict}
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "list": list}
_MIN_BYTES = 256

Path = tuple[Any, ...]  # the keys that lead to a leaf


def encode(tree: Any, prefix: str) -> tuple[bytes, dict[str, torch.Tensor]]:
    """Return the JSON, and the tensors by the names of their blobs."""
    tensors: dict[str, torch.Tensor] = {}

    def plain(x: Any, path: str) -> Any:
        if x is None or isinstance(x, bool | int | float | str):
            return x
        if isinstance(x, np.generic):
            return x.item()
        if isinstance(x, RemoteTensor):
            tensors[path] = x
            return {"blob": path}
        if isinstance(x, torch.Tensor):
            data = base64.b64encode(dtypes.as_array(x.detach()).tobytes()).decode()
            return {"tensor": [dtypes.to_numpy(x.dtype).name, x.shape, data]}
        for tag, kind in _MAPPINGS.items():
            if isinstance(x, kind):
                return {tag: [[plain(k, path), plain(v, f"{path}/{k}")] for k, v in x.items()]}
        for tag, kind in _SEQUENCES.items():
            if isinstance(x, kind):
                return {tag: [plain(item, f"{path}/{k}") for k, item in enumerate(x)]}
        raise UnsupportedError(
            f"persist cannot keep {quoted(path)}, which is a {type(x).__name__}; it keeps tensors, "
            "numbers, text and containers of those"
        )

    text = json.dumps(plain(tree, prefix), separators=(",", ":")).encode()
    return padded(text), tensors


def padded(text: bytes) -> bytes:
    """The padding keeps the blob's shape from step to step, and with it the server's plan."""
    return text.ljust(max(_MIN_BYTES, 2 ** len(text).bit_length()))


def scalars(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield the leaves that stand for themselves in the JSON."""
    if isinstance(tree, dict | list | tuple):
        for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from scalars(child, (*path, key))
    elif tree is None or isinstance(tree, int | float | str | np.generic):
        yield path, tree.item() if isinstance(tree, np.generic) else tree


def replaced(tree: Any, leaves: Mapping[Path, Any], path: Path = ()) -> Any:
    """Return a copy that has these leaves, and whose JSON is otherwise the same."""
    if isinstance(tree, dict):
        items = {key: replaced(x, leaves, (*path, key)) for key, x in tree.items()}
        return Counter(items) if isinstance(tree, Counter) else items
    if isinstance(tree, list | tuple):
        children = [replaced(x, leaves, (*path, key)) for key, x in enumerate(tree)]
        return children if isinstance(tree, list) else tuple(children)
    return leaves.get(path, tree)


def decode(text: bytes, tensor_of: Callable[[str], Any]) -> Any:
    def rich(tagged: dict[str, Any]) -> Any:
        ((tag, contents),) = tagged.items()
        if tag == "blob":
            return tensor_of(contents)
        if tag == "tensor":
            dtype, shape, data = contents
            array = np.frombuffer(base64.b64decode(data), dtype).reshape(shape)
            return dtypes.as_cpu_tensor(array.copy())
        return _MAPPINGS[tag](dict(contents)) if tag in _MAPPINGS else _SEQUENCES[tag](contents)

    return json.loads(text, object_hook=rich)
