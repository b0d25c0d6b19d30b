"""ONNX Runtime on the CPU, with its default graph optimisations and all cores."""

from collections.abc import Callable

import numpy as np
import onnxruntime


def inference_step(path: str) -> Callable[..., tuple[np.ndarray, ...]]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # errors only
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]
    return lambda *inputs: tuple(session.run(None, dict(zip(names, inputs, strict=True))))
