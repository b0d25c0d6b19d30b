"""A batch, which knows what has become of each value of one example."""

from outboard_server.compiler import primitives as p
from outboard_server.compiler.primitives import Value


class Batch:
    """The values of `size` examples. `batch[x]` is what takes the place of one example's `x`.

    A value that may differ between examples is *mapped*: `x in batch` is true, and `batch[x]` has
    the examples on a new first axis. Any other is shared by all examples, and keeps its shape.
    """

    def __init__(self, size: int, index: Value | None = None) -> None:
        """`index` is the stand-in for an example's number, as a vector of one element."""
        self.size, self.index = size, index
        self.values: dict[Value, Value] = {}
        self.results: dict[Value, list[Value]] = {}  # of each mapped primitive that has several
        if index is not None:
            self.values[index] = p.iota(size).reshape(size, 1)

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

    def emit(self, y: Value, *operands: Value, **params: object) -> Value:
        """Apply the primitive of `y` for all examples, with these of its parameters changed."""
        spec = p.checked_spec(y.dtype, (self.size, *y.shape))
        return p.emit(y.primitive, operands, spec, **y.params | params)
