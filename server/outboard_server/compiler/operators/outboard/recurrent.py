"""PyTorch's LSTM with `proj_size`, which ONNX lacks."""

from outboard_server.compiler.operators.arguments import require_rank
from outboard_server.compiler.operators.onnx.recurrent import Direction, Layer
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value


@operator("outboard", "ProjectedLSTM")
def projected_lstm(
    projection: Value,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    *,
    direction: Direction = "forward",
) -> list[Value]:
    """ONNX's LSTM, whose hidden values pass through weights of (directions, outputs, cells)."""
    require_rank(projection, 3)
    layer = Layer(
        x, w, r, b, sequence_lens, direction, projection.shape[2], batch_first=False, clip=None,
        activation_names=(), alphas=(), betas=(), projection=projection,
    )  # fmt: skip
    return layer.lstm(initial_h, initial_c, peepholes=None, input_forget=False)
