"""The kernel of a loop. Each trip makes the calls of its body, as a run does those of a program."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from outboard_kernels.cpu import pieces, small_loops
from outboard_kernels.cpu.calls import Call, make, picker
from outboard_kernels.program import Instruction, Program


class Loop:
    def __init__(self, instruction: Instruction, calls: Sequence[Call]) -> None:
        """`calls` compute the body's instructions, except for those that load its arguments."""
        self._instruction = instruction
        self.calls = calls
        self._body: Program = instruction.param("body")
        instructions = self._body.instructions
        loads = ((k, i) for k, i in enumerate(instructions) if i.primitive == "load")
        self._positions = {load.param("index"): k for k, load in loads}  # of the arguments
        self._in_place = list(self._body.chains())  # the parts of the state that trips write into
        self._constants = [call for call in calls if not instructions[call.result].operands]
        self._of_a_trip = [
            call._replace(released=[k for k in call.released if instructions[k].operands])
            for call in calls
            if instructions[call.result].operands
        ]
        self._is_small = small_loops.small_loop_bytes(instruction) is not None

    def __call__(self, *operands: np.ndarray) -> Any:
        if self._is_small:
            return small_loops.run(self._instruction, *operands)
        return self.call_by_call(*operands)

    def call_by_call(self, *operands: np.ndarray) -> Any:
        param, stores, positions = self._instruction.param, self._body.stores, self._positions
        carried, length, is_conditional = param("carried"), param("length"), param("conditional")
        values: list[Any] = [None] * len(self._body.instructions)
        for index, position in positions.items():
            values[position] = operands[index]
        for constant in self._constants:
            values[constant.result] = constant.kernel()
        owned = self._instruction.in_place
        state: Any = [
            pieces.copied(x) if k in self._in_place and k not in owned else x
            for k, x in enumerate(operands[:carried])
        ]
        parts = [(position, k) for k, position in positions.items() if k < carried]
        scanned = range(carried, carried + param("scanned"))
        rows = [(position, operands[k]) for k, position in positions.items() if k in scanned]
        stacks = [np.empty(shape, dtype) for dtype, shape in self._instruction.results[carried:]]
        collected = list(zip(stacks, stores[carried:], strict=True))
        next_state, yield_point = picker(stores[:carried]), pieces.current_yield_point.get()

        for trip in itertools.count() if length is None else range(length):
            if is_conditional and not state[0]:
                break
            yield_point()
            for position, k in parts:
                values[position] = state[k]
            for position, x in rows:
                values[position] = x[trip]
            make(self._of_a_trip, values, yield_point)
            for stack, position in collected:
                pieces.assign(stack[trip, ...], values[position])
            state = next_state(values)
            if self._in_place:
                state = self._detached(state)
        # The program around the loop may overwrite an operand, once the loop has used it.
        last = (x if k in owned else _apart_from(x, operands) for k, x in enumerate(state))
        return [*last, *stacks]

    def _detached(self, state: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the state without views of the parts that the next trip will write into."""
        written = [state[k] for k in self._in_place]
        return [x if k in self._in_place else _apart_from(x, written) for k, x in enumerate(state)]


def _apart_from(x: np.ndarray, others: Sequence[np.ndarray]) -> np.ndarray:
    return pieces.copied(x) if any(np.may_share_memory(x, other) for other in others) else x
