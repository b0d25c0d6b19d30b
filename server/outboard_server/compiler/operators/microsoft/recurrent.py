"""A recurrent layer with quantised weights."""

from outboard_kernels.dtypes import INT8, UINT8
from outboard_protocol.errors import ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths.activations import clip as clipped
from outboard_server.compiler.operators.arguments import require_rank, require_same_shape
from outboard_server.compiler.operators.onnx.quantization import dynamic_grid
from outboard_server.compiler.operators.onnx.recurrent import Direction, Layer
from outboard_server.compiler.operators.registry import Floats, Texts, operator
from outboard_server.compiler.primitives import Value


@operator("microsoft", "DynamicQuantizeLSTM")
def dynamic_quantize_lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None,
    sequence_lens: Value | None,
    initial_h: Value | None,
    initial_c: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero_point: Value,
    r_scale: Value,
    r_zero_point: Value,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Texts = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: bool = False,
) -> list[Value]:
    """LSTM with transposed, quantized weights. What they multiply is quantized as it comes."""
    w, r = _dequantized(w, w_scale, w_zero_point), _dequantized(r, r_scale, r_zero_point)
    layer = Layer(
        x, w, r, b, sequence_lens, direction, hidden_size, False, clip,
        activations, activation_alpha, activation_beta, _product, _product,
    )  # fmt: skip
    return layer.lstm(initial_h, initial_c, peepholes, input_forget)


def _dequantized(weight: Value, scale: Value, zero_point: Value) -> Value:
    """Return a weight of (directions, inputs, outputs) as floats, in the layout of ONNX's LSTM."""
    p.require_dtype(weight, {INT8, UINT8}, "8-bit integers for the weights")
    require_rank(weight, 3)
    require_same_shape(scale, zero_point)
    directions, _, outputs = weight.shape
    if scale.shape not in ((directions,), (directions, outputs)):
        raise ShapeError(f"{scale} is not a scale for each direction or column of {weight}")
    scale, zero_point = (p.expand_dims(x, range(1, 4 - x.ndim)) for x in (scale, zero_point))
    return ((p.widened(weight) - zero_point) * scale).transpose(0, 2, 1)


def _product(x: Value, weights: Value) -> Value:
    """Multiply with each direction's `x` rounded to 256 steps, straight through for gradients."""
    scale, zero_point = dynamic_grid(x, (1, 2))
    rounded = clipped(p.rint(x / scale), -zero_point, 255 - zero_point) * scale
    return (x + p.stop_gradient(rounded - x)) @ weights.transpose(0, 2, 1)
