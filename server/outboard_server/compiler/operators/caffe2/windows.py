"""The arguments that say how a window slides and where the channels are.

Caffe2 takes each setting in three forms: a list (`strides`), one number for every axis (`stride`)
and a number for each side of an image (`stride_h` and `stride_w`). The first one given counts.
"""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias, TypedDict

from outboard_protocol.errors import InvalidArgumentError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths.pooling import Window
from outboard_server.compiler.operators.registry import Ints
from outboard_server.compiler.primitives import Value

Order: TypeAlias = Literal["NCHW", "NHWC"]

# These are the values of `legacy_pad`.
EXPLICIT, VALID, SAME, CAFFE_LEGACY_POOLING = range(4)


class PadArguments(TypedDict, total=False):
    pads: Ints
    pad: int
    pad_t: int
    pad_l: int
    pad_b: int
    pad_r: int


class WindowArguments(PadArguments, total=False):
    kernels: Ints
    kernel: int
    kernel_h: int
    kernel_w: int
    strides: Ints
    stride: int
    stride_h: int
    stride_w: int
    dilations: Ints
    dilation: int
    dilation_h: int
    dilation_w: int
    legacy_pad: Literal[0, 1, 2, 3]


def channels_first(x: Value, order: Order) -> Value:
    return x if order == "NCHW" else p.moveaxis(x, -1, 1)


def in_order(x: Value, order: Order) -> Value:
    """Move the channels back to where `order` has them. This undoes `channels_first`."""
    return x if order == "NCHW" else p.moveaxis(x, 1, -1)


def channel_axis(order: Order) -> int:
    return 1 if order == "NCHW" else -1


def setting(given: Mapping[str, Any], name: str, count: int, sides: str = "hw") -> Ints:
    """Return a setting as a tuple, whichever form it was given in. It is empty if unset."""
    if given.get(f"{name}s"):
        return tuple(given[f"{name}s"])
    if name in given:
        return (given[name],) * count
    keys = [f"{name}_{side}" for side in sides]
    numbers = tuple(given[key] for key in keys if key in given)
    if 0 < len(numbers) < len(keys):
        raise InvalidArgumentError(
            f"needs all of {', '.join(keys)}; Caffe2 ignores an incomplete set, so remove it to "
            "get Caffe2's result"
        )
    return numbers


def kernel_sizes(x: Value, given: WindowArguments) -> Ints:
    return setting(given, "kernel", p.spatial_rank(x))


def stated_window(x: Value, sizes: Ints, given: WindowArguments) -> Window:
    """Return the window with only the padding that is given as numbers."""
    rank = p.spatial_rank(x)
    strides, dilations = setting(given, "stride", rank), setting(given, "dilation", rank)
    pads = setting(given, "pad", 2 * rank, sides="tlbr")
    if any(pads) and given.get("legacy_pad") in (VALID, SAME):
        raise InvalidArgumentError(f"legacy_pad VALID or SAME cannot go with pads of {list(pads)}")
    return Window.over(x, sizes, strides, dilations, pads)


def sliding_window(x: Value, sizes: Ints, given: WindowArguments) -> Window:
    """Return the window with the padding that `legacy_pad` calls for."""
    window, legacy_pad = stated_window(x, sizes, given), given.get("legacy_pad", EXPLICIT)
    if legacy_pad in (EXPLICIT, VALID):
        return window
    padding = []
    for axis, extent in enumerate(x.shape[2:]):
        stride, span, (before, _) = window.strides[axis], window.spans[axis], window.padding[axis]
        if legacy_pad == SAME:
            last_start = (extent - 1) // stride * stride
            before = int((last_start + span - extent) / 2)  # It is negative if strides skip.
        else:  # Caffe rounds the count up, but starts no window in the padding at the end.
            last_start = -((span - extent - 2 * before) // stride) * stride
            if before and last_start >= before + extent:
                last_start -= stride
        padding.append((before, max(0, last_start + span - before - extent)))
    return window._replace(padding=tuple(padding))
