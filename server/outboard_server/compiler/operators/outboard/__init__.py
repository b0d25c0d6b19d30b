"""Our own operators: gradient requests, and what NumPy has and ONNX lacks."""
