"""Recurrent layers. All steps' inputs are projected in one product, and the steps are unrolled."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from outboard_kernels.dtypes import FLOATS, INTEGERS
from outboard_protocol.errors import InvalidArgumentError, quoted
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import activations, arranging
from outboard_server.compiler.operators.arguments import require_rank, require_shape
from outboard_server.compiler.operators.onnx.stepping import (
    directed,
    pieces,
    settle,
    steps,
)
from outboard_server.compiler.operators.registry import Floats, Texts, operator
from outboard_server.compiler.primitives import Value
from outboard_server.compiler.scope import Scope

Direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]
Activation: TypeAlias = Callable[[Value], Value]

# A longer sequence runs in segments, which share a plan and have yield points between them.
_UNROLLED_STEPS = 256

# Each name maps to its function, and to the defaults of the alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], Floats]] = {
    "Relu": (p.relu, ()),
    "Tanh": (p.tanh, ()),
    "Sigmoid": (p.sigmoid, ()),
    "Softplus": (activations.softplus, ()),
    "Softsign": (lambda x: x / (1 + abs(x)), ()),
    "Elu": (activations.elu, (1.0,)),
    "LeakyRelu": (activations.leaky_relu, (0.01,)),
    "ThresholdedRelu": (lambda x, alpha: p.where(x < alpha, 0, x), (1.0,)),
    "Affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "ScaledTanh": (lambda x, alpha, beta: alpha * p.tanh(beta * x), (1.0, 1.0)),
    "HardSigmoid": (lambda x, alpha, beta: activations.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
}


@dataclass(frozen=True)
class _Cell:
    """What the steps of one direction share."""

    direction: int
    weight: Value  # (hidden, gates * hidden)
    bias: Value  # the recurrence's own, without the input's
    activations: Sequence[Activation]
    clip: float | None

    @functools.cached_property
    def by_gate(self) -> tuple[list[Value], list[Value]]:
        """The weight and the bias of each gate."""
        gates = self.weight.shape[1] // self.weight.shape[0]
        weights = arranging.split_evenly(self.weight, gates, -1)
        return weights, arranging.split_evenly(self.bias, gates, -1)

    def recurrence(self, hidden: Value) -> Value:
        return hidden @ self.weight + self.bias

    def gate(self, activation: int, x: Value) -> Value:
        clipped = x if self.clip is None else activations.clip(x, -self.clip, self.clip)
        return self.activations[activation](clipped)


# A `_Step` maps a cell, a projected input and the state to the next state, hidden values first.
_Step: TypeAlias = Callable[..., Sequence[Value]]


@dataclass(frozen=True)
class _Layer:
    """The inputs and attributes that all three kinds of layer have."""

    x: Value
    w: Value
    r: Value
    b: Value | None
    sequence_lens: Value | None
    direction: Direction
    hidden_size: int | None
    batch_first: bool
    clip: float | None

    @property
    def directions(self) -> int:
        return 2 if self.direction == "bidirectional" else 1

    def activations(
        self, defaults: Texts, names: Texts, alphas: Floats, betas: Floats
    ) -> list[list[Activation]]:
        """Return each direction's functions. Each takes the next alpha or beta that it needs."""
        names, count = names or defaults * 2, len(defaults)
        if len(names) not in (count * self.directions, count * 2):
            raise InvalidArgumentError(
                f"needs {count} activation(s) for each direction, and got {len(names)}"
            )
        supplies = iter(alphas), iter(betas)

        def bound(name: str) -> Activation:
            name = next((known for known in _ACTIVATIONS if known.lower() == name.lower()), name)
            if name not in _ACTIVATIONS:
                known = ", ".join(_ACTIVATIONS)
                raise InvalidArgumentError(f"there is no activation {quoted(name)}; use {known}")
            function, usual = _ACTIVATIONS[name]
            settings = [next(given, value) for given, value in zip(supplies, usual, strict=False)]
            return lambda x: function(x, *settings)

        return [list(map(bound, names[k * count :][:count])) for k in range(self.directions)]

    def run(
        self,
        step: _Step,
        gates: int,
        activations: Sequence[Sequence[Activation]],
        initial: Sequence[Value | None],
        scope: Scope,
    ) -> list[Value]:
        """Return the hidden values of every step, and then each part of the last state."""
        self._check(gates)
        x = self._swapped(p.widened(self.x))
        active = self._active(*x.shape[:2])
        if active:
            x = p.where(active[0], x, 0)  # Padding may hold NaN, which would reach the gradients.
        states = [self._initial(state, x) for state in initial]
        bias = (
            p.full((self.directions, 2 * self.r.shape[1]), 0, x.dtype) if self.b is None else self.b
        )

        results = []
        for index, (w, r, b, *state) in enumerate(steps([self.w, self.r, bias, *states])):
            input_bias, recurrence_bias = arranging.split_evenly(p.widened(b), 2, -1)
            weight = p.widened(r).transpose(1, 0)
            cell = _Cell(index, weight, recurrence_bias, activations[index], self.clip)
            backwards = index == 1 or self.direction == "reverse"
            inputs = [directed(v, backwards) for v in (x @ w.transpose(1, 0) + input_bias, *active)]
            y, state = _recur(step, cell, inputs, state, scope)
            results.append([directed(y, backwards), *state])

        y, *last = (p.stack(part).astype(self.x.dtype) for part in zip(*results, strict=True))
        order = (2, 1, 0, 3) if self.batch_first else (1, 0, 2, 3)
        return [p.transpose(y, order), *map(self._swapped, last)]

    def _check(self, gates: int) -> None:
        p.require_dtype(self.x, FLOATS, "floats")
        require_rank(self.x, 3)
        require_rank(self.r, 3)
        hidden = self.r.shape[2] if self.hidden_size is None else self.hidden_size
        if hidden < 1:
            raise InvalidArgumentError(f"the hidden size must be positive, not {hidden}")
        require_shape(self.r, (self.directions, gates * hidden, hidden), "R")
        require_shape(self.w, (self.directions, gates * hidden, self.x.shape[2]), "W")
        if self.b is not None:
            require_shape(self.b, (self.directions, 2 * gates * hidden), "B")
        if self.clip is not None and not self.clip > 0:
            raise InvalidArgumentError(f"clip must be positive, not {self.clip}")

    def _swapped(self, x: Value) -> Value:
        """Convert between the layer's layout and the one with the batch second."""
        return x.transpose(1, 0, 2) if self.batch_first else x

    def _initial(self, state: Value | None, x: Value) -> Value:
        directions, batch, hidden = self.directions, x.shape[1], self.r.shape[2]
        if state is None:
            return p.full((directions, batch, hidden), 0, x.dtype)
        leading = (batch, directions) if self.batch_first else (directions, batch)
        require_shape(state, (*leading, hidden), "the initial state")
        return self._swapped(p.widened(state))

    def _active(self, longest: int, batch: int) -> list[Value]:
        """Return a mask of the steps that lie within each sequence, or [] if all of them do."""
        if (lengths := self.sequence_lens) is None:
            return []
        p.require_dtype(lengths, INTEGERS, "integers for sequence_lens")
        require_shape(lengths, (batch,), "sequence_lens")
        message = f"a sequence length of {{}} is not in [0, {longest}]"
        lengths = p.guard(lengths, (lengths >= 0) & (lengths <= longest), message)
        return [p.iota(longest).reshape(longest, 1, 1) < lengths.reshape(batch, 1)]


def _recur(
    step: _Step, cell: _Cell, inputs: Sequence[Value], state: list[Value], scope: Scope
) -> tuple[Value, list[Value]]:
    """Unroll one direction. Beyond its length, a sequence keeps its state and outputs zeros."""
    parts = []
    for part in pieces(inputs, _UNROLLED_STEPS, scope):
        outputs = []
        for projected, *active in steps(part):
            updated = list(step(cell, projected, *state))
            if active:
                updated = [p.where(active[0], *pair) for pair in zip(updated, state, strict=True)]
            state = updated
            outputs.append(state[0])
        parts.append(p.stack(outputs))
        if inputs[0].shape[0] > _UNROLLED_STEPS:
            settle(scope, parts[-1], *state)
    y = p.concatenate(parts, 0) if parts else p.full((0, *state[0].shape), 0, state[0].dtype)
    return (p.where(inputs[1], y, 0) if inputs[1:] else y), state


@operator("onnx", "RNN")
def rnn(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Texts = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: bool = False,
    scope: Scope,
) -> list[Value]:
    """A simple recurrent layer. Returns the hidden values of every step, and those of the last."""

    def step(cell: _Cell, projected: Value, hidden: Value) -> list[Value]:
        return [cell.gate(0, projected + cell.recurrence(hidden))]

    layer = _Layer(x, w, r, b, sequence_lens, direction, hidden_size, layout, clip)
    functions = layer.activations(("Tanh",), activations, activation_alpha, activation_beta)
    return layer.run(step, 1, functions, [initial_h], scope)


@operator("onnx", "GRU")
def gru(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Texts = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: bool = False,
    linear_before_reset: bool = False,
    scope: Scope,
) -> list[Value]:
    """A gated recurrent layer, with weights in the order update, reset, hidden."""

    def step(cell: _Cell, projected: Value, hidden: Value) -> list[Value]:
        inputs = arranging.split_evenly(projected, 3, -1)
        if linear_before_reset:
            recurrent = arranging.split_evenly(cell.recurrence(hidden), 3, -1)
            update, reset = (cell.gate(0, inputs[k] + recurrent[k]) for k in (0, 1))
            memory = reset * recurrent[2]
        else:
            weights, biases = cell.by_gate
            update, reset = (
                cell.gate(0, inputs[k] + hidden @ weights[k] + biases[k]) for k in (0, 1)
            )
            memory = (reset * hidden) @ weights[2] + biases[2]
        return [(1 - update) * cell.gate(1, inputs[2] + memory) + update * hidden]

    layer = _Layer(x, w, r, b, sequence_lens, direction, hidden_size, layout, clip)
    defaults = ("Sigmoid", "Tanh")
    functions = layer.activations(defaults, activations, activation_alpha, activation_beta)
    return layer.run(step, 3, functions, [initial_h], scope)


@operator("onnx", "LSTM")
def lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Texts = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: bool = False,
    layout: bool = False,
    scope: Scope,
) -> list[Value]:
    """Long short-term memory, with weights in the order input, output, forget, cell.

    Returns the hidden values of every step, those of the last, and the last cell state.
    """
    layer = _Layer(x, w, r, b, sequence_lens, direction, hidden_size, layout, clip)
    views = []
    if peepholes is not None:
        require_rank(r, 3)
        require_shape(peepholes, (layer.directions, 3 * r.shape[2]), "P")
        views = [arranging.split_evenly(row, 3, -1) for (row,) in steps([peepholes])]

    def step(cell: _Cell, projected: Value, hidden: Value, memory: Value) -> list[Value]:
        totals = arranging.split_evenly(projected + cell.recurrence(hidden), 4, -1)

        def gate(k: int, seen: Value) -> Value:
            return cell.gate(0, totals[k] + views[cell.direction][k] * seen if views else totals[k])

        admitted = gate(0, memory)
        retained = 1 - admitted if input_forget else gate(2, memory)
        memory = retained * memory + admitted * cell.gate(1, totals[3])
        return [gate(1, memory) * cell.activations[2](memory), memory]

    defaults = ("Sigmoid", "Tanh", "Tanh")
    functions = layer.activations(defaults, activations, activation_alpha, activation_beta)
    return layer.run(step, 4, functions, [initial_h, initial_c], scope)
