"""Restores weight tying, which exporters lose if they transpose a weight for one of its uses.

Fine-tuning must move both together, so the copy becomes a node that computes it again.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx

from outboard_server.compiler.onnx.ordering import names_read
from outboard_server.compiler.onnx.pytorch import ExportRecord, is_anonymous
from outboard_server.compiler.onnx.tensors import spec_of

_ArrayOf = Callable[[onnx.TensorProto], np.ndarray]


def tie(graph: onnx.GraphProto, record: ExportRecord, array_of: _ArrayOf) -> bool:
    """Replace each copy of a tied weight with a node, and return whether there was any."""
    read = {name for node in graph.node for name in names_read(node)}
    weights = {
        tensor.name: array_of(tensor)
        for tensor in graph.initializer
        if tensor.name in read and tensor.dims and "float" in spec_of(tensor).dtype.name
    }
    tables = {name for node in graph.node if node.op_type == "Gather" for name in node.input[:1]}
    # Of two tied weights the first stays: the module's own, or else an embedding table.
    names = sorted(weights, key=lambda name: (_is_copy(name, record), name not in tables))
    nodes = [*_recorded_ties(names, weights, record), *_evident_ties(names, weights, record)]
    copies = {node.output[0] for node in nodes}
    _remove(copies, graph.initializer)
    _remove(copies, graph.input)
    for node in nodes:
        graph.node.insert(0, node)
    return bool(nodes)


def _remove(names: set[str], entries: Any) -> None:
    """Remove entries from a repeated field in place, so that references to others stay valid."""
    for position in reversed([k for k, entry in enumerate(entries) if entry.name in names]):
        del entries[position]


def _is_copy(name: str, record: ExportRecord) -> bool:
    return is_anonymous(name) or record.state_behind(name) not in ([], [name])


def _recorded_ties(
    names: Sequence[str], weights: dict[str, np.ndarray], record: ExportRecord
) -> Iterator[onnx.NodeProto]:
    """Yield a node for each initializer that stems from the same parameter as an earlier one."""
    firsts: dict[str, str] = {}
    for name in names:
        state = record.state_behind(name)
        if len(state) != 1 or not record.is_parameter(name):
            continue
        if (first := firsts.setdefault(state[0], name)) == name:
            continue
        is_alike = _is_copy(first, record) and _equal(weights[name], weights[first])
        if is_alike:
            yield onnx.helper.make_node("Identity", [first], [name])
        elif weights[name].ndim == 2 and _equal(weights[name], weights[first].T):
            yield onnx.helper.make_node("Transpose", [first], [name], perm=[1, 0])


def _evident_ties(
    names: Sequence[str], weights: dict[str, np.ndarray], record: ExportRecord
) -> Iterator[onnx.NodeProto]:
    """Yield a node for each exact transpose of a matrix that is not as plain as a mask."""
    by_first_column: dict[bytes, str] = {}
    for name in names:
        matrix = weights[name]
        if matrix.ndim != 2 or not matrix.size or record.is_parameter(name) is not None:
            continue
        first = by_first_column.get(matrix[0].tobytes())
        may_be_copy = is_anonymous(name) or not record.is_pytorch
        if first and may_be_copy and _is_evident_transpose(matrix, weights[first]):
            yield onnx.helper.make_node("Transpose", [first], [name], perm=[1, 0])
        elif not is_anonymous(name):
            by_first_column.setdefault(matrix[:, 0].tobytes(), name)


def _is_evident_transpose(copy: np.ndarray, matrix: np.ndarray) -> bool:
    is_varied = len(set(copy[:64, :64].ravel().tolist())) > 3
    return is_varied and _equal(copy, matrix.T) and not _equal(copy, matrix)


def _equal(a: np.ndarray, b: np.ndarray) -> bool:
    return a.dtype == b.dtype and np.array_equal(a, b)
