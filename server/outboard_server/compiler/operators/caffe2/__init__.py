"""Caffe2's operators, as of its last release in PyTorch 1.10."""

from outboard_server.compiler.operators.registry import tolerate

# Caffe2's helpers put these on any operator. They tune an engine, or mean nothing to an operator
# that does not declare them.
tolerate(
    "caffe2",
    "order", "run_once", "seed", "use_cudnn", "cudnn_exhaustive_search", "exhaustive_search",
    "ws_nbytes_limit", "cudnn_state", "deterministic", "shared_buffer", "float16_compute",
    "enable_tensor_core", "force_algo", "force_algo_fwd", "force_algo_dgrad", "force_algo_wgrad",
    "algo", "convolution_transform_strategy", "no_gradient_to_input", "no_bias", "is_test",
    "allow_broadcast_fastpath", "net_pos",
)  # fmt: skip
