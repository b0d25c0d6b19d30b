"""Convolutions of (batch, channels, *space), with their biases."""

from outboard_kernels.dtypes import FLOATS
from outboard_kernels.program import Convolution, Shape
from outboard_protocol.errors import InvalidArgumentError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths.norms import per_channel
from outboard_server.compiler.maths.pooling import Window
from outboard_server.compiler.primitives import Value


def window_sizes(x: Value, weight: Value, stated: Shape) -> Shape:
    """Return the weight's spatial extents, which must be the stated ones if there are any."""
    if weight.ndim != x.ndim or stated not in ((), weight.shape[2:]):
        wanted = f" as a window of {list(stated)}" if stated else ""
        raise ShapeError(f"cannot convolve {x} with {weight}{wanted}")
    return weight.shape[2:]


def add_bias(y: Value, bias: Value | None) -> Value:
    return y if bias is None else y + per_channel(bias, y)


def convolve(x: Value, weight: Value, window: Window, groups: int) -> Value:
    """Convolve with a weight of (filters, channels / groups, *window). Negative padding crops."""
    x = p.pad(x, [(min(0, before), min(0, after)) for before, after in window.padding])
    padding = [(max(0, before), max(0, after)) for before, after in window.padding]
    return p.conv(x, weight, window.strides, padding, window.dilations, groups)


def reach(x: Value, window: Window) -> Shape:
    """Return the extents that windows cover if there is one for each position in `x`."""
    return tuple(
        (extent - 1) * stride + span
        for extent, stride, span in zip(x.shape[2:], window.strides, window.spans, strict=True)
    )


def extended(window: Window, extra: Shape, what: str) -> Window:
    """Return the window of a transposed convolution whose output has `extra` more at each end."""
    extra = extra or (0,) * len(window.sizes)
    if len(extra) != len(window.sizes) or min(extra) < 0:
        raise InvalidArgumentError(
            f"{what} must be {len(window.sizes)} numbers, none negative, not {list(extra)}"
        )
    pairs = zip(window.padding, extra, strict=True)
    return window._replace(padding=tuple((before, after - more) for (before, after), more in pairs))


def convolve_transposed(x: Value, weight: Value, window: Window, groups: int) -> Value:
    """Apply the transpose of a (channels, filters / groups, *window) weight. Padding crops."""
    if groups < 1 or x.shape[1] % groups or x.shape[1] != weight.shape[0]:
        raise ShapeError(f"cannot convolve {x} with the transpose of {weight} in {groups} group(s)")
    whole = reach(x, window)
    space = [extent - sum(widths) for extent, widths in zip(whole, window.padding, strict=True)]
    if min(space) < 1:
        raise ShapeError(f"the padding leaves nothing of the {list(whole)} that {x} spreads to")
    dtype, (x, weight) = p.multiplicands(x, weight)
    p.require_dtype(x, FLOATS, "floats")
    leading = (x.shape[0], weight.shape[1] * groups)
    if x.size == 0 or weight.size == 0:
        return p.full((*leading, *space), 0, dtype)

    # The primitive crops both sides alike, so any excess on one side is cropped afterwards.
    shared = tuple(max(0, min(widths)) for widths in window.padding)
    shape = (*leading, *(extent - 2 * width for extent, width in zip(whole, shared, strict=True)))
    steps = window.capped(whole)
    geometry = Convolution(shape, weight.shape, x.shape, steps.strides, shared, steps.dilations)
    y = p.convolve("conv_input_gradient", x, weight, geometry).astype(dtype)
    pairs = zip(window.padding, shared, strict=True)
    return p.pad(y, [(width - before, width - after) for (before, after), width in pairs])
