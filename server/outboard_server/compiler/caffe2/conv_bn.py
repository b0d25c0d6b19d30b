"""Folds test-mode batch normalisation into the convolution before it."""

from collections.abc import Sequence

import numpy as np

from outboard_protocol.caffe2.caffe2_pb2 import NetDef, OperatorDef
from outboard_protocol.errors import DtypeError, InvalidArgumentError, ShapeError, quoted
from outboard_server.compiler.caffe2.rewriting import (
    CONVOLUTIONS,
    Blobs,
    NewBlobs,
    Rewriter,
    argument,
)
from outboard_server.compiler.metering import Meter
from outboard_server.compiler.scope import missing_blob

_BYTES_PER_BLOB = 1000  # for Python's objects
_BYTES_PER_FOLDED_ELEMENT = 9  # its product in float64, and whether that is finite


def fuse_conv_bn(net: NetDef, blobs: Blobs, meter: Meter) -> NewBlobs:
    """Fold the batch norms. New weights get new names, since other nets may read the old ones."""
    rewriter = Rewriter(net, blobs)
    new_blobs: NewBlobs = {}
    for position in rewriter.positions(CONVOLUTIONS):
        folded: list[np.ndarray] = []  # A Conv may be followed by several SpatialBNs.
        while (follower := rewriter.follower(position)) is not None:
            conv, norm = net.op[position], net.op[follower]
            names = [*norm.input[1:], *conv.input[1:]]
            if not _is_foldable(conv, norm) or any(map(rewriter.is_written, names)):
                break
            meter.yield_point()
            statistics = [_read(blobs, name) for name in norm.input[1:]]
            weights = folded or [_read(blobs, name) for name in conv.input[1:]]
            _check(names, statistics, weights)
            if not folded:  # Many operators may share one weight, and each gets its own copy.
                weight = weights[0]
                meter.take(2 * _BYTES_PER_BLOB + weight.nbytes + len(weight) * weight.itemsize)
            with meter.taking(_BYTES_PER_FOLDED_ELEMENT * weights[0].size):
                candidate = _fold(statistics, _epsilon(norm), *weights)
                is_finite = all(np.isfinite(array).all() for array in candidate)
            if not is_finite:
                break  # For example, the scale may take float16 weights out of range.
            folded, position = candidate, rewriter.merge(position, follower)
        if folded:
            conv = net.op[position]
            names = [rewriter.new_input(conv.input[1], end) for end in ("folded", "folded_bias")]
            conv.input[1:] = names
            new_blobs.update(zip(names, folded, strict=True))
    rewriter.finish()
    return new_blobs


def _read(blobs: Blobs, name: str) -> np.ndarray:
    if name not in blobs:
        raise missing_blob(name, blobs)
    return blobs[name].read()


def _is_foldable(conv: OperatorDef, norm: OperatorDef) -> bool:
    return (
        norm.type == "SpatialBN"
        and bool(argument(norm, "is_test"))
        and len(norm.input) == 5
        and len(conv.input) in (2, 3)
        and argument(conv, "activation", b"identity") == b"identity"
        and argument(conv, "order", b"NCHW") == argument(norm, "order", b"NCHW")
    )


def _epsilon(norm: OperatorDef) -> float:
    epsilon = argument(norm, "epsilon", 1e-5)
    if not isinstance(epsilon, int | float):
        raise InvalidArgumentError("FuseConvBN: SpatialBN's epsilon must be a number")
    return epsilon


def _check(names: Sequence[str], statistics: list[np.ndarray], weights: list[np.ndarray]) -> None:
    weight, label = weights[0], quoted(names[len(statistics)])
    if weight.ndim < 3:
        raise ShapeError(f"FuseConvBN: the filter {label} {list(weight.shape)} has no window")
    for name, array in zip(names, statistics + weights, strict=False):
        if array.dtype.kind in "biu":
            raise DtypeError(f"FuseConvBN: {quoted(name)} must hold floats, not {array.dtype}")
        if array is not weight and array.shape != weight.shape[:1]:
            raise ShapeError(
                f"FuseConvBN: {quoted(name)} {list(array.shape)} must have one number for each "
                f"filter of {label} {list(weight.shape)}"
            )


def _fold(
    statistics: list[np.ndarray], epsilon: float, weight: np.ndarray, bias: np.ndarray | float = 0
) -> list[np.ndarray]:
    """Return the folded weight and bias. Output channels come first in NCHW and NHWC alike."""
    scale, shift, mean, variance = (array.astype(np.float64) for array in statistics)
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance + epsilon)
        new_weight = weight * factor.reshape(-1, *[1] * (weight.ndim - 1))
        new_bias = (bias - mean) * factor + shift
        return [new_weight.astype(weight.dtype), new_bias.astype(weight.dtype)]
