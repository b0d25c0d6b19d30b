"""ONNX Runtime on the CPU, with its default graph optimisations and, by default, all cores."""

import logging
from collections.abc import Callable

import numpy as np
import onnxruntime
from onnxruntime.quantization import matmul_nbits_quantizer


def inference_step(path: str) -> Callable[..., tuple[np.ndarray, ...]]:
    session = _session(path)
    names = [port.name for port in session.get_inputs()]
    return lambda *inputs: tuple(session.run(None, dict(zip(names, inputs, strict=True))))


def like_a_model(path: str, threads: int) -> Callable[..., dict[str, np.ndarray]]:
    """It takes and returns arrays by name, as an `ob.Model` does."""
    session = _session(path, threads)
    names = [port.name for port in session.get_outputs()]
    return lambda **inputs: dict(zip(names, session.run(None, inputs), strict=True))


def quantize_to_4_bits(path: str, target: str) -> None:
    """It works in blocks of 32, and leaves an embedding alone even where the output shares it."""
    matmul_nbits_quantizer.logger.setLevel(logging.WARNING)
    quantizer = matmul_nbits_quantizer.MatMulNBitsQuantizer(path, block_size=32, is_symmetric=True)
    quantizer.process()
    quantizer.model.save_model_to_file(target)


def _session(path: str, threads: int = 0) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # errors only
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
