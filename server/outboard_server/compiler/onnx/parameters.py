"""Tells a model's parameters from its constants. ONNX does not, so this mostly goes by use."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from outboard_protocol.graph import Node
from outboard_server.compiler.onnx.pytorch import ExportRecord
from outboard_server.compiler.onnx.quantized import INTEGER_PRODUCTS
from outboard_server.compiler.onnx.translation import StoredTensor

_NORMALIZATIONS = [f"{k}Normalization" for k in ("Batch", "Group", "Instance", "Layer", "RMS")]
_PRODUCTS = {"MatMul", "Conv", "FusedMatMul", "TransposeMatMul", "NhwcConv"}

# These inputs hold a layer's weights.
WEIGHT_INPUTS = {
    **dict.fromkeys(["MatMul", "Gemm", "Einsum"], (0, 1, 2)),
    **dict.fromkeys(["Conv", "ConvTranspose", *_NORMALIZATIONS], (1, 2)),
    **dict.fromkeys(["RNN", "GRU", "LSTM"], (1, 2, 3, 7)),
    "DeformConv": (1, 3),
    "PRelu": (1,),
    # The rest are ONNX Runtime's. Its operators with quantised weights have only float biases.
    **dict.fromkeys(["FusedMatMul", "TransposeMatMul", "FusedGemm", "GemmFastGelu"], (0, 1, 2)),
    **dict.fromkeys(["FusedConv", "NhwcConv", "Attention", "GroupNorm"], (1, 2)),
    **dict.fromkeys(["BiasAdd", "BiasGelu", "BiasSplitGelu", "FastGelu"], (1,)),
    **dict.fromkeys(["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"], (2, 3, 4)),
    "DynamicQuantizeLSTM": (3, 7),
    "DynamicQuantizeMatMul": (4,),
    "EmbedLayerNormalization": (2, 3, 4, 5, 6),
    "GroupQueryAttention": (11, 14, 15),
    "MatMulIntegerToFloat": (6,),
    "MatMulNBits": (5,),
    "MultiHeadAttention": (3,),
    "QAttention": (2,),
    "RelativePositionBias": (0,),
    "SimplifiedLayerNormalization": (1,),
    "SkipGroupNorm": (1, 2, 4),
}  # fmt: skip
# A tensor in these inputs may be learned, but may also be a mask or a fixed factor.
_ARITHMETIC = {
    "Add": (0, 1), "Sum": (0, 1, 2), "Mul": (0, 1), "Sub": (0,), "Div": (0,),
    "Attention": (5,), "MultiHeadAttention": (0, 5), "BiasAdd": (0, 2), "BiasSoftmax": (1,),
    "FusedConv": (3,), "SkipLayerNormalization": (0, 1), "SkipSimplifiedLayerNormalization": (0, 1),
}  # fmt: skip
# These operators pass their first input on in another form, so their result's uses are its uses.
_CARRIERS = {
    "Identity", "Cast", "CastLike", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose",
    "Expand", "Tile", "Slice", "Split", "Gather", "GatherND", "GatherElements", "Pad", "Resize",
    "Dropout", "Neg", "Exp", "Sigmoid", "Softplus", "Softmax", "Tanh", "LayerNormalization",
    "LpNormalization", "SplitToSequence", "SequenceAt", "QuantizeLinear", "DequantizeLinear",
}  # fmt: skip
# These operators' results are still in the quantised units of their first input.
_KEEPING_QUANTIZED = {"Cast", "Sub", "Reshape", "Transpose", "Gather"}
_MASKING_VALUE = -1e4  # Attention adds this, or less, to the scores that it hides.


class _Use(NamedTuple):
    operator: str
    position: int
    node: Node


def find_parameters(
    stored: Mapping[str, StoredTensor],
    arrays: Mapping[str, np.ndarray],
    nodes: Iterable[Node],
    record: ExportRecord,
) -> set[str]:
    """Return which stored values are parameters. The exporter's record decides, if it can."""
    flow = _Flow(
        nodes, {name for name, array in arrays.items() if array.dtype in (np.int8, np.uint8)}
    )

    def is_parameter(value: str) -> bool:
        array, (name, _, is_initializer) = arrays[value], stored[value]
        if not (
            is_initializer and "float" in array.dtype.name and array.size and flow.reads(value)
        ):
            return False
        recorded = record.is_parameter(name)
        if recorded is not None:
            return recorded
        if array.size == 1 and record.is_unlabelled_state(name):
            return flow.may_be_learned(value)  # A number in the source would be a Constant node.
        return flow.suggests_parameter(value, array)

    return set(filter(is_parameter, stored))


class _Flow:
    def __init__(self, nodes: Iterable[Node], stored_integers: set[str]) -> None:
        self._uses: dict[str, list[_Use]] = {}
        self._producers: dict[str, str] = {}
        # A factor of a quantised tensor, or of a scale, is a scale too.
        self._quantized = set(stored_integers)
        for node in nodes:
            operator = node.operator.partition("@")[0]
            if self._gives_quantized(operator, node):
                self._quantized.update(node.outputs)
            self._producers.update(dict.fromkeys(node.outputs, operator))
            for position, name in enumerate(node.inputs):
                self._uses.setdefault(name, []).append(_Use(operator, position, node))

    def reads(self, name: str) -> bool:
        return name in self._uses

    def may_be_learned(self, name: str) -> bool:
        """Return whether a value is neither a running statistic nor a scale of quantisation."""
        return not any(
            _is_statistic(use)
            or self._scales_quantized(use)
            or (use.position > 0 and use.operator in ("QuantizeLinear", "DequantizeLinear"))
            for use in self._uses_of(name)
        )

    def suggests_parameter(self, name: str, array: np.ndarray) -> bool:
        uses = list(self._uses_of(name))
        if array.ndim == 0 or any(map(_is_statistic, uses)):
            return False
        if array.size == max(array.shape) and any(map(self._gives_angles, uses)):
            return False  # These are the frequencies of a position's embedding.
        if any(use.position in WEIGHT_INPUTS.get(use.operator, ()) for use in uses):
            return True
        if array.ndim > 1 and any(use.operator == "Gather" and use.position == 0 for use in uses):
            return not _is_mask(array)  # A table that is no mask is an embedding.
        uses = [use for use in uses if use.position in _ARITHMETIC.get(use.operator, ())]
        if any(map(self._scales_quantized, uses)):
            return False
        if array.size == 1:  # One number is an epsilon or a scale, unless it is a bias.
            return any(map(self._adds_to_product, uses))
        return bool(uses) and not _is_mask(array)

    def _uses_of(self, name: str) -> Iterator[_Use]:
        pending, seen = [name], {name}
        while pending:
            for use in self._uses.get(pending.pop(), ()):
                yield use
                if use.operator == "Concat" or (use.operator in _CARRIERS and use.position == 0):
                    pending += set(use.node.outputs) - seen
                    seen.update(use.node.outputs)

    def _gives_quantized(self, operator: str, node: Node) -> bool:
        if operator in INTEGER_PRODUCTS or operator.endswith("QuantizeLinear"):
            return True
        is_kept = operator in _KEEPING_QUANTIZED
        return is_kept and not self._quantized.isdisjoint(node.inputs[:1])

    def _scales_quantized(self, use: _Use) -> bool:
        others = [name for k, name in enumerate(use.node.inputs) if k != use.position]
        return use.operator == "Mul" and not self._quantized.isdisjoint(others)

    def _gives_angles(self, use: _Use) -> bool:
        results = use.node.outputs if use.operator in ("Mul", *_PRODUCTS) else ()
        return {"Sin", "Cos"} <= {later.operator for y in results for later in self._uses_of(y)}

    def _adds_to_product(self, use: _Use) -> bool:
        operands = map(self._producers.get, use.node.inputs)
        return use.operator == "Add" and not _PRODUCTS.isdisjoint(operands)


def _is_statistic(use: _Use) -> bool:
    return use.operator == "BatchNormalization" and use.position > 2


def _is_mask(array: np.ndarray) -> bool:
    if float(array.min()) <= _MASKING_VALUE:
        return True
    ones, zeros = np.count_nonzero(array == 1), np.count_nonzero(array == 0)
    return bool(ones and zeros and ones + zeros == array.size)
