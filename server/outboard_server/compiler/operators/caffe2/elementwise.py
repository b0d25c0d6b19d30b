"""Functions of one tensor, conversions and copies."""

from outboard_kernels.dtypes import INTEGERS, UINT8
from outboard_protocol.errors import InvalidArgumentError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import activations
from outboard_server.compiler.operators.caffe2.data_types import dtype_of
from outboard_server.compiler.operators.common import unary_operators
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value

unary_operators(
    "caffe2",
    Negative=(p.negative, "`-x`."),
    Sqr=(lambda x: x * x, "`x ** 2`."),
    Cube=(lambda x: (p.accumulating(x) ** 2 * x).astype(x.dtype), "`x ** 3`."),
    Rsqrt=(activations.in_wide_floats(lambda x: 1 / p.sqrt(x)), "`1 / sqrt(x)`."),
    Cbrt=(p.cbrt, "The cube root."),
    IsNaN=(lambda x: p.not_equal(x, x).astype(UINT8), "1 for NaN and 0 for all else, as uint8."),
    StopGradient=(p.stop_gradient, "A copy through which no gradient flows."),
)


@operator(
    "caffe2", "Copy", "Alias", "CopyCPUToGPU", "CopyGPUToCPU", "CopyFromCPUInput", "EnsureCPUOutput"
)
def copy(x: Value) -> Value:
    """A copy. It shares no memory with `x`, and the server moves blobs between devices itself."""
    return x


@operator("caffe2", "Cast")
def cast(x: Value, *, to: int | str = "FLOAT", from_type: int | str | None = None) -> Value:
    """Converts elements. Floats saturate an integer dtype. `from_type` is not needed."""
    return x.astype(dtype_of(to))


@operator("caffe2", "Scale")
def scaled(x: Value, *, scale: float = 1.0) -> Value:
    """`scale * x`, in the dtype of `x`."""
    return (p.widened(x) * scale).astype(x.dtype)


@operator("caffe2", "Clip")
def clip(x: Value, *, min: float | None = None, max: float | None = None) -> Value:
    """Limits elements to [min, max]."""
    return activations.clip(x, min, max).astype(x.dtype)


@operator("caffe2", "Logit")
def logit(x: Value, *, eps: float = 1e-6) -> Value:
    """`log(x / (1 - x))`, after `x` is limited to [eps, 1 - eps]."""
    if not 0 <= eps < 0.5:
        raise InvalidArgumentError(f"eps must be in [0, 0.5), not {eps}")
    probability = activations.clip(p.widened(x), eps, 1 - eps)
    return p.log(probability / (1 - probability)).astype(p.floating(x).dtype)


@operator("caffe2", "ReplaceNaN")
def replace_nan(x: Value, *, value: float = 0.0) -> Value:
    """`value` in place of each NaN."""
    return p.where(p.equal(x, x), x, p.full((), value, x.dtype))


@operator("caffe2", "Mod")
def mod(x: Value, *, divisor: int, sign_follow_divisor: bool = False) -> Value:
    """The remainder of integers, with the sign of `x` or, if asked, of the divisor."""
    p.require_dtype(x, INTEGERS, "integers")
    if divisor == 0:
        raise InvalidArgumentError("the divisor cannot be 0")
    return x % divisor if sign_follow_divisor else p.fmod(x, divisor)
