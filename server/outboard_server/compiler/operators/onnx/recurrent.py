"""Recurrent layers. All steps' inputs are projected in one product, and the steps are one loop.

A step works on tensors of (directions, batch, features), so each trip serves both directions.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from outboard_kernels.dtypes import FLOATS, INTEGERS
from outboard_kernels.extents import derived
from outboard_protocol.errors import InvalidArgumentError, quoted
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import activations, arranging
from outboard_server.compiler.operators.arguments import require_rank, require_shape
from outboard_server.compiler.operators.onnx.stepping import directed
from outboard_server.compiler.operators.registry import Floats, Texts, operator
from outboard_server.compiler.primitives import Value

Direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]
Activation: TypeAlias = Callable[[Value], Value]
# A product takes (directions, rows, n) and weights of (directions, outputs, n). It returns floats
# of (directions, rows, outputs).
Product: TypeAlias = Callable[[Value, Value], Value]
# A step maps a projected input and the state to the next state, whose hidden values come first.
_Step: TypeAlias = Callable[..., Sequence[Value]]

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


class _Function(NamedTuple):
    """An activation with its settings."""

    name: str
    settings: Floats

    def apply(self, x: Value) -> Value:
        return _ACTIVATIONS[self.name][0](x, *self.settings)


def _product(x: Value, weights: Value) -> Value:
    return x @ p.widened(weights).transpose(0, 2, 1)


@dataclass(frozen=True)
class Layer:
    """The inputs and attributes that all kinds of layer have, and how it multiplies by W and R."""

    x: Value
    w: Value
    r: Value
    b: Value | None
    sequence_lens: Value | None
    direction: Direction
    hidden_size: int | None
    batch_first: bool
    clip: float | None
    activation_names: Texts
    alphas: Floats
    betas: Floats
    input_product: Product = _product
    hidden_product: Product = _product
    projection: Value | None = None  # It maps an LSTM's cells to fewer hidden values.

    @property
    def directions(self) -> int:
        return 2 if self.direction == "bidirectional" else 1

    def rnn(self, initial_h: Value | None) -> list[Value]:
        self._check(gates=1)
        (activation,) = self._activations("Tanh")

        def step(projected: Value, hidden: Value) -> list[Value]:
            return [activation(self._clipped(projected + self.hidden_product(hidden, self.r)))]

        return self._run(step, self._biases(), [initial_h])

    def gru(self, initial_h: Value | None, linear_before_reset: bool) -> list[Value]:
        self._check(gates=3)
        gate, activation = self._activations("Sigmoid", "Tanh")
        biases, sizes = self._biases(), [2 * self.r.shape[2], self.r.shape[2]]

        def step(projected: Value, hidden: Value) -> list[Value]:
            to_gates, to_candidate = p.split(projected, sizes, -1)
            if linear_before_reset:
                recurrence = sum(biases[1:], self.hidden_product(hidden, self.r))
                from_hidden, memory = p.split(recurrence, sizes, -1)
            else:
                gate_weights, candidate_weights = p.split(self.r, sizes, 1)
                from_hidden = self.hidden_product(hidden, gate_weights)
            gates = gate(self._clipped(to_gates + from_hidden))
            update, reset = arranging.split_evenly(gates, 2, -1)
            if linear_before_reset:
                memory = reset * memory
            else:
                memory = self.hidden_product(reset * hidden, candidate_weights)
            candidate = activation(self._clipped(to_candidate + memory))
            return [(1 - update) * candidate + update * hidden]

        return self._run(step, biases[:1] if linear_before_reset else biases, [initial_h])

    def lstm(
        self,
        initial_h: Value | None,
        initial_c: Value | None,
        peepholes: Value | None,
        input_forget: bool,
    ) -> list[Value]:
        self._check(gates=4)
        gate, activation, output = self._activations("Sigmoid", "Tanh", "Tanh")
        size = self.r.shape[1] // 4
        views = []
        if peepholes is not None:
            require_shape(peepholes, (self.directions, 3 * size), "P")
            views = arranging.split_evenly(p.expand_dims(peepholes, 1), 3, -1)

        def step(projected: Value, hidden: Value, memory: Value) -> list[Value]:
            totals = projected + self.hidden_product(hidden, self.r)
            # With the gates first, each one's values are contiguous.
            by_gate = totals.reshape(*hidden.shape[:2], 4, size).transpose(2, 0, 1, 3)
            to_gates, to_cell = p.split(by_gate, [3, 1], 0)
            # Without peepholes, no gate waits for the memory, and one call opens all three.
            parts = to_gates if views else gate(self._clipped(to_gates))
            gates = [p.squeeze(part, 0) for part in p.split(parts, [1, 1, 1], 0)]
            candidate = activation(self._clipped(p.squeeze(to_cell, 0)))

            def opened(k: int, seen: Value) -> Value:
                return gate(self._clipped(gates[k] + views[k] * seen)) if views else gates[k]

            admitted = opened(0, memory)
            retained = 1 - admitted if input_forget else opened(2, memory)
            memory = retained * memory + admitted * candidate
            shown = opened(1, memory) * output(memory)
            return [shown if self.projection is None else _product(shown, self.projection), memory]

        return self._run(step, self._biases(), [initial_h, initial_c])

    def _run(
        self, step: _Step, biases: Sequence[Value], initial: Sequence[Value | None]
    ) -> list[Value]:
        """Return the hidden values of every step, and then each part of the last state.

        Beyond its length, a sequence keeps its state and outputs zeros.
        """
        x = self._swapped(p.widened(self.x))
        length, batch, width = x.shape
        active = self._active(length, batch)
        if active:
            x = p.where(active[0], x, 0)  # Padding may hold NaN, which would reach the gradients.
        rows = p.stack(self._in_each_direction(x)).reshape(self.directions, length * batch, width)
        projected = self.input_product(rows, self.w)
        if biases:
            projected = projected + sum(biases[1:], biases[0])
        projected = projected.reshape(self.directions, length, batch, self.r.shape[1])
        masks = [p.stack(self._in_each_direction(mask), 1) for mask in active]
        widths = self.r.shape[2], self.r.shape[1] // 4  # of the hidden values, and an LSTM's cells
        states = [self._initial(state, x, n) for state, n in zip(initial, widths, strict=False)]

        loop = p.Loop()
        with loop.trip():
            state = list(map(loop.carry, states))
            updated = step(loop.row_of(projected.transpose(1, 0, 2, 3)), *state)
            for mask in map(loop.row_of, masks):
                updated = [p.where(mask, *pair) for pair in zip(updated, state, strict=True)]
        loop.updates |= zip(state, updated, strict=True)
        *last, y = loop.scan(length, state, updated[:1])

        parts = zip(arranging.split_evenly(y, self.directions, 1), self._backwards, strict=True)
        y = p.concatenate([directed(part, backwards) for part, backwards in parts], 1)
        if active:
            y = p.where(p.expand_dims(active[0], 1), y, 0)
        results = [y.transpose(2, 0, 1, 3) if self.batch_first else y, *map(self._swapped, last)]
        return [result.astype(self.x.dtype) for result in results]

    @property
    def _backwards(self) -> list[bool]:
        return [False, True] if self.directions == 2 else [self.direction == "reverse"]

    def _in_each_direction(self, sequence: Value) -> list[Value]:
        return [directed(sequence, backwards) for backwards in self._backwards]

    def _activations(self, *defaults: str) -> list[Activation]:
        """Return a function for each default. Each takes the next alpha or beta that it needs."""
        names, count = self.activation_names or defaults * 2, len(defaults)
        if len(names) not in (count * self.directions, count * 2):
            raise InvalidArgumentError(
                f"needs {count} activation(s) for each direction, and got {len(names)}"
            )
        supplies = iter(self.alphas), iter(self.betas)

        def bound(name: str) -> _Function:
            name = next((known for known in _ACTIVATIONS if known.lower() == name.lower()), name)
            if name not in _ACTIVATIONS:
                known = ", ".join(_ACTIVATIONS)
                raise InvalidArgumentError(f"there is no activation {quoted(name)}; use {known}")
            pairs = zip(supplies, _ACTIVATIONS[name][1], strict=False)
            return _Function(name, tuple(next(given, usual) for given, usual in pairs))

        functions = list(map(bound, names[: count * self.directions]))
        return [_by_direction(functions[k::count]) for k in range(count)]

    def _clipped(self, x: Value) -> Value:
        return x if self.clip is None else activations.clip(x, -self.clip, self.clip)

    def _biases(self) -> list[Value]:
        """Return the input's bias and the recurrence's, or [] if there are none."""
        if self.b is None:
            return []
        return arranging.split_evenly(p.expand_dims(p.widened(self.b), 1), 2, -1)

    def _check(self, gates: int) -> None:
        p.require_dtype(self.x, FLOATS, "floats")
        require_rank(self.x, 3)
        require_rank(self.r, 3)
        hidden = self.r.shape[2] if self.hidden_size is None else self.hidden_size
        if hidden < 1:
            raise InvalidArgumentError(f"the hidden size must be positive, not {hidden}")
        outputs = hidden if self.projection is None else self.r.shape[2]
        require_shape(self.r, (self.directions, gates * hidden, outputs), "R")
        if self.projection is not None:
            require_shape(self.projection, (self.directions, outputs, hidden), "the projection")
        require_shape(self.w, (self.directions, gates * hidden, self.x.shape[2]), "W")
        if self.b is not None:
            require_shape(self.b, (self.directions, 2 * gates * hidden), "B")
        if self.clip is not None and not self.clip > 0:
            raise InvalidArgumentError(f"clip must be positive, not {self.clip}")

    def _swapped(self, x: Value) -> Value:
        """Convert between the layer's layout and the one with the batch second."""
        return x.transpose(1, 0, 2) if self.batch_first else x

    def _initial(self, state: Value | None, x: Value, hidden: int) -> Value:
        directions, batch = self.directions, x.shape[1]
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
        message = derived(str.format, "a sequence length of {{}} is not in [0, {}]", longest)
        lengths = p.guard(lengths, (lengths >= 0) & (lengths <= longest), message)
        return [p.iota(longest).reshape(longest, 1, 1) < lengths.reshape(batch, 1)]


def _by_direction(functions: Sequence[_Function]) -> Activation:
    """Return an activation that gives each direction its own function."""

    def separately(x: Value) -> Value:
        parts = zip(functions, arranging.split_evenly(x, len(functions), -3), strict=True)
        return p.concatenate([function.apply(part) for function, part in parts], -3)

    return functions[0].apply if len(set(functions)) == 1 else separately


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
) -> list[Value]:
    """A simple recurrent layer. Returns the hidden values of every step, and those of the last."""
    layer = Layer(
        x, w, r, b, sequence_lens, direction, hidden_size, layout, clip,
        activations, activation_alpha, activation_beta,
    )  # fmt: skip
    return layer.rnn(initial_h)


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
) -> list[Value]:
    """A gated recurrent layer, with weights in the order update, reset, hidden."""
    layer = Layer(
        x, w, r, b, sequence_lens, direction, hidden_size, layout, clip,
        activations, activation_alpha, activation_beta,
    )  # fmt: skip
    return layer.gru(initial_h, linear_before_reset)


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
) -> list[Value]:
    """Long short-term memory, with weights in the order input, output, forget, cell.

    Returns the hidden values of every step, those of the last, and the last cell state.
    """
    layer = Layer(
        x, w, r, b, sequence_lens, direction, hidden_size, layout, clip,
        activations, activation_alpha, activation_beta,
    )  # fmt: skip
    return layer.lstm(initial_h, initial_c, peepholes, input_forget)
