"""Recurrent layers. Each layer of a stack is one loop on the server, whatever the length."""

import functools
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from outboard.torch._ops.lowering import Tensor, aten, node, nodes, refuse_unless, tensor
from outboard.torch._ops.whole import composes, whole


class _Kind(NamedTuple):
    operator: str
    gates: list[int]  # PyTorch's gates, in the order in which the server wants them
    settings: dict[str, Any]


_KINDS = {
    "lstm": _Kind("onnx.LSTM", [0, 3, 1, 2], {}),
    "gru": _Kind("onnx.GRU", [1, 0, 2], {"linear_before_reset": True}),
    "rnn_tanh": _Kind("onnx.RNN", [0], {}),
    "rnn_relu": _Kind("onnx.RNN", [0], {"activations": ["Relu", "Relu"]}),
}


@whole
def recurrent_layer(
    kind: str,
    x: Tensor,
    lengths: Tensor | None,
    hidden: Tensor,
    memory: Tensor | None,
    input_weights: Tensor,
    hidden_weights: Tensor,
    input_bias: Tensor | None,
    hidden_bias: Tensor | None,
    projection: Tensor | None,
) -> list[Tensor]:
    """Return the outputs and the last state. Parameters and states begin with the direction."""
    operator, gates, settings = _KINDS[kind]
    (length, batch, _), (directions, _, width) = x.shape, hidden.shape
    state = [hidden] if memory is None else [hidden, memory]
    refuse_unless(length > 0, kind, "the sequence's length to be larger than 0")
    dtypes = {each.dtype for each in (x, *state, input_weights, hidden_weights)}
    refuse_unless(len(dtypes) == 1, kind, f"input, state and weights of one dtype, not {dtypes}")

    def reordered(parameter: Tensor) -> Tensor:
        by_gate = parameter.unflatten(1, (len(gates), -1))
        return tensor(node("onnx.Gather", by_gate, gates, axis=1), by_gate).flatten(1, 2)

    biases = [reordered(bias) for bias in (input_bias, hidden_bias) if bias is not None]
    bias = torch.cat(biases, 1) if biases else None
    inputs = [x, reordered(input_weights), reordered(hidden_weights), bias, lengths, *state]
    if projection is not None:
        operator, inputs = "outboard.ProjectedLSTM", [projection, *inputs]
    direction = "forward" if directions == 1 else "bidirectional"
    y, *last = nodes(operator, 1 + len(state), *inputs, direction=direction, **settings)
    outputs = tensor(y, x, shape=(length, directions, batch, width))
    return [outputs.transpose(1, 2).flatten(2).contiguous(), *map(tensor, last, state)]


def _stack(
    kind: str,
    x: Tensor,
    lengths: Tensor | None,
    initial: Tensor | list[Tensor],
    parameters: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> list[Tensor]:
    """Run all layers over (length, batch, features). Return the outputs and the last state."""
    directions = 1 + bidirectional
    count = len(parameters) // (layers * directions)  # for one direction of one layer
    parts = [part.chunk(layers) for part in (initial if isinstance(initial, list) else [initial])]
    last = []
    for layer, state in enumerate(zip(*parts, strict=True)):
        own = parameters[layer * directions * count :][: directions * count]
        stacked = [torch.stack(own[k::count]) for k in range(count)]
        weights, biases = stacked[:2], stacked[2:4] if has_biases else [None, None]
        projection = stacked[-1] if count % 2 else None
        hidden, memory = state if kind == "lstm" else (*state, None)
        x = functional.dropout(x, dropout, train) if layer else x
        x, *ends = recurrent_layer(kind, x, lengths, hidden, memory, *weights, *biases, projection)
        last.append(ends)
    return [x, *map(torch.cat, zip(*last, strict=True))]


def _over_padded(kind: str, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *settings, batch_first = rest
    y, *last = _stack(kind, _swapped(x, batch_first), None, *settings)
    return _swapped(y, batch_first), *last


def _over_packed(kind: str, data: Tensor, batch_sizes: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    x, lengths = unpack(data, batch_sizes, False, 0, 0)
    y, *last = _stack(kind, x, lengths.to(x.device), *rest)
    return pack(y, lengths, False)[0], *last


for _kind in _KINDS:
    composes(getattr(aten, _kind).input)(functools.partial(_over_padded, _kind))
    composes(getattr(aten, _kind).data)(functools.partial(_over_packed, _kind))


# PyTorch keeps a packed batch's lengths on the CPU, and would make a slice for each of them. Here
# they become a tensor of positions, so batches of any lengths have the same graph.


@composes(aten._pack_padded_sequence.default, always=True)
def pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = _swapped(x, batch_first)
    positions = torch.arange(x.shape[0] * x.shape[1], device="cpu").view(x.shape[:2])
    positions, batch_sizes = aten._pack_padded_sequence(positions, lengths, False)
    return x.flatten(0, 1).index_select(0, positions.to(x.device)), batch_sizes


@composes(aten._pad_packed_sequence.default, always=True)
def unpack(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, fill: float, length: int
) -> tuple[Tensor, Tensor]:
    count, positions = len(data), torch.arange(len(data), device="cpu")
    positions, lengths = aten._pad_packed_sequence(
        positions, batch_sizes, batch_first, count, length
    )
    rows = torch.cat([data, data.new_full((1, *data.shape[1:]), fill)])
    padded = rows.index_select(0, positions.flatten().to(data.device))
    return padded.unflatten(0, positions.shape), lengths


def _swapped(x: Tensor, batch_first: bool) -> Tensor:
    return x.transpose(0, 1) if batch_first else x


# Off the CPU, PyTorch's cells call fused kernels. The server fuses these formulas by itself.


def _gates(x: Tensor, hidden: Tensor, *parameters: Any) -> tuple[Tensor, Tensor]:
    """Return what the input and the hidden values contribute to a cell's gates."""
    need = f"one batch size for the input and the state, not {len(x)} and {len(hidden)}"
    refuse_unless(len(x) == len(hidden), "a recurrent cell", need)
    return functional.linear(x, *parameters[::2]), functional.linear(hidden, *parameters[1::2])


@composes(aten.lstm_cell.default, always=True)
def lstm_cell(x: Tensor, state: list[Tensor], *parameters: Any) -> tuple[Tensor, Tensor]:
    hidden, memory = state
    admit, retain, candidate, show = torch.add(*_gates(x, hidden, *parameters)).chunk(4, 1)
    memory = retain.sigmoid() * memory + admit.sigmoid() * candidate.tanh()
    return show.sigmoid() * memory.tanh(), memory


@composes(aten.gru_cell.default, always=True)
def gru_cell(x: Tensor, hidden: Tensor, *parameters: Any) -> Tensor:
    seen, recalled = (part.chunk(3, 1) for part in _gates(x, hidden, *parameters))
    reset, update = ((seen[k] + recalled[k]).sigmoid() for k in (0, 1))
    candidate = (seen[2] + reset * recalled[2]).tanh()
    return candidate + update * (hidden - candidate)
