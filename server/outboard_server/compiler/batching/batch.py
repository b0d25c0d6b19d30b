"""A batch, which knows what has become of each value of one example."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from outboard_server.compiler import primitives as p
from outboard_server.compiler.primitives import Operand, Value


@dataclass(eq=False)
class Batch:
    """The values of `size` examples. `batch[x]` is what takes the place of one example's `x`.

    A value that may differ between examples is *mapped*: `x in batch` is true, and `batch[x]` has
    the examples on a new first axis. Any other is shared by all examples, and keeps its shape.
    """

    size: int
    index: Value | None = None  # the stand-in for an example's number
    active: Value | None = None  # within a loop or a branch, the examples that are not idle
    values: dict[Value, Value] = field(default_factory=dict)
    results: dict[Value, list[Value]] = field(default_factory=dict)  # of primitives with several

    def __getitem__(self, x: Value) -> Value:
        return self.values.get(x, x)

    def __contains__(self, x: Value) -> bool:
        return x in self.results or self[x].ndim > x.ndim

    def stacked(self, x: Value) -> Value:
        """Return each example's `x` along a first axis. A shared one is only broadcast."""
        return p.broadcast_to(self[x], (self.size, *x.shape))

    def aligned(self, x: Value, rank: int) -> Value:
        """Return what broadcasts against a batch, as `x` does against an example of this rank."""
        if x not in self:
            return self[x]
        return self[x].reshape(self.size, *[1] * (rank - x.ndim), *x.shape)

    def replace_idle(self, inputs: Iterable[Value], active: Value) -> None:
        """Give the examples that are not `active` the inputs of one that is."""
        lender = p.where(active, p.iota(self.size), 0).max()
        for x in filter(self.__contains__, inputs):
            borrowed = p.stop_gradient(p.gather(self[x], lender, 0))
            self.values[x] = per_example(active, self[x], borrowed)

    def emit(self, y: Value, *operands: Value, **params: object) -> Value:
        """Apply the primitive of `y` for all examples, with these of its parameters changed."""
        spec = p.checked_spec(y.dtype, (self.size, *y.shape))
        return p.emit(y.primitive, operands, spec, **y.params | params)


def per_example(chosen: Value, stack: Value, otherwise: Operand) -> Value:
    """Return a stack, with other values for the examples whose bool in `chosen` is false."""
    return p.where(chosen.reshape(chosen.size, *[1] * (stack.ndim - 1)), stack, otherwise)
