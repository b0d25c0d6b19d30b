"""Outboard's client. docs/reference/python-api.md is its reference."""

# fmt: off
# ruff: noqa: I001
from outboard import data, durability, nn, optim, random
from outboard._src import methods as _methods
from outboard._src.client import Client, OperatorInfo, connect, embedded
from outboard._src.curves.exporting import export_curves
from outboard._src.curves.plotting import plot
from outboard._src.custom_gradient import custom_gradient
from outboard._src.drawing import Drawing
from outboard._src.function import Function
from outboard._src.gradient_check import check_gradients
from outboard._src.jacobian import jacobian
from outboard._src.jobs import Job
from outboard._src.models.generation.decoder import Decoder
from outboard._src.models.model import Model
from outboard._src.modes import autocast, find_nans, no_grad
from outboard._src.ops import (
    abs, absolute, add, all, any, arange, arccos, arccosh, arcsin, arcsinh, arctan, arctan2,
    arctanh, argmax, argmin, argsort, asarray, astype, attention, avg_pool, batch_norm,
    binary_cross_entropy, bitwise_and, bitwise_or, bitwise_xor, broadcast_to, cbrt, ceil, check,
    clip, concatenate, cond, conv, conv_transpose, cos, cosh, cross_entropy, cumprod, cumsum, diag,
    diagonal, divide, dot, dynamic_slice, dynamic_update_slice, einsum, elu, equal, erf, exp, exp2,
    expand_dims, expm1, eye, flip, floor, floor_divide, fmod, full, full_like, gelu, grad, greater,
    greater_equal, group_norm, hypot, index, invert, isclose, isfinite, isinf, isnan, layer_norm,
    leaky_relu, left_shift, less, less_equal, linspace, log, log10, log1p, log2, log_softmax,
    logaddexp, logical_and, logical_not, logical_or, logical_xor, logsumexp, matmul, max, max_pool,
    maximum, mean, median, min, minimum, mod, moveaxis, multiply, nan_to_num, negative, nonzero,
    norm, not_equal, one_hot, ones, ones_like, outer, pad, power, prod, quantile, reciprocal,
    recompute, relu, remainder, renorm, repeat, reshape, right_shift, rint, rms_norm, roll, round,
    scan, scatter, sigmoid, sign, silu, sin, sinh, softmax, softplus, sort, split, sqrt, square,
    squeeze, stack, std, stop_gradient, subtract, sum, swapaxes, take, take_along_axis, tan, tanh,
    tensordot, tile, top_k, trace, transpose, tril, triu, trunc, unique, var, vmap, where,
    while_loop, zeros, zeros_like,
)
from outboard._src.pipeline import Steps
from outboard._src.profiling.profile import Profile
from outboard._src.tensor import Tensor
from outboard._src.transport.outcomes import took_effect
from outboard._src.workspace import Workspace
from outboard_protocol.errors import (
    AuthenticationError, AutogradError, BlobNotFoundError, CancelledError, CheckError,
    CheckpointNotFoundError, DataDependentError, DeadlineError, DeviceError, DtypeError, Error,
    FunctionNotFoundError, GraphError, GraphNotFoundError, IndexOutOfRangeError, InternalError,
    InvalidArgumentError, JobNotFoundError, LimitError, ModelNotFoundError, NotFoundError,
    OutOfMemoryError, PermissionDeniedError, ProtocolError, QuotaError, ResultLostError,
    RolledBackError, ShapeError, StaleGraphError, StorageError, TensorNotFoundError, TracingError,
    UnavailableError, UnsupportedError, WorkspaceNotFoundError,
)
from outboard_protocol.wire import TensorSpec, bfloat16

__all__ = [
    "data", "durability", "nn", "optim", "random",
    "Client", "Decoder", "Drawing", "Function", "Job", "Model", "OperatorInfo", "Profile", "Steps",
    "Tensor", "TensorSpec", "Workspace", "autocast", "bfloat16", "check_gradients", "connect",
    "custom_gradient", "embedded", "export_curves", "find_nans", "jacobian", "no_grad", "plot",
    "took_effect",
    # Operations on tensors
    "abs", "absolute", "add", "all", "any", "arange", "arccos", "arccosh", "arcsin", "arcsinh",
    "arctan", "arctan2", "arctanh", "argmax", "argmin", "argsort", "asarray", "astype", "attention",
    "avg_pool", "batch_norm", "binary_cross_entropy", "bitwise_and", "bitwise_or", "bitwise_xor",
    "broadcast_to", "cbrt", "ceil", "check", "clip", "concatenate", "cond", "conv",
    "conv_transpose", "cos", "cosh", "cross_entropy", "cumprod", "cumsum", "diag", "diagonal",
    "divide", "dot", "dynamic_slice", "dynamic_update_slice", "einsum", "elu", "equal", "erf",
    "exp", "exp2", "expand_dims", "expm1", "eye", "flip", "floor", "floor_divide", "fmod", "full",
    "full_like", "gelu", "grad", "greater", "greater_equal", "group_norm", "hypot", "index",
    "invert", "isclose", "isfinite", "isinf", "isnan", "layer_norm", "leaky_relu", "left_shift",
    "less", "less_equal", "linspace", "log", "log10", "log1p", "log2", "log_softmax", "logaddexp",
    "logical_and", "logical_not", "logical_or", "logical_xor", "logsumexp", "matmul", "max",
    "max_pool", "maximum", "mean", "median", "min", "minimum", "mod", "moveaxis", "multiply",
    "nan_to_num", "negative", "nonzero", "norm", "not_equal", "one_hot", "ones", "ones_like",
    "outer", "pad", "power", "prod", "quantile", "reciprocal", "recompute", "relu", "remainder",
    "renorm", "repeat", "reshape", "right_shift", "rint", "rms_norm", "roll", "round", "scan",
    "scatter", "sigmoid", "sign", "silu", "sin", "sinh", "softmax", "softplus", "sort", "split",
    "sqrt", "square", "squeeze", "stack", "std", "stop_gradient", "subtract", "sum", "swapaxes",
    "take", "take_along_axis", "tan", "tanh", "tensordot", "tile", "top_k", "trace", "transpose",
    "tril", "triu", "trunc", "unique", "var", "vmap", "where", "while_loop", "zeros",
    "zeros_like",
    # Errors
    "AuthenticationError", "AutogradError", "BlobNotFoundError", "CancelledError", "CheckError",
    "CheckpointNotFoundError", "DataDependentError", "DeadlineError", "DeviceError", "DtypeError",
    "Error", "FunctionNotFoundError", "GraphError", "GraphNotFoundError", "IndexOutOfRangeError",
    "InternalError", "InvalidArgumentError", "JobNotFoundError", "LimitError", "ModelNotFoundError",
    "NotFoundError", "OutOfMemoryError", "PermissionDeniedError", "ProtocolError", "QuotaError",
    "ResultLostError", "RolledBackError", "ShapeError", "StaleGraphError", "StorageError",
    "TensorNotFoundError", "TracingError", "UnavailableError", "UnsupportedError",
    "WorkspaceNotFoundError",
]
# fmt: on

_methods.attach()

# A traceback should name an error as a program catches it: `outboard.ShapeError`.
for _name in __all__:
    if _name.endswith("Error"):
        globals()[_name].__module__ = __name__
