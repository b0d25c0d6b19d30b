"""ONNX's operators, as of its latest opset. Where ONNX requires equal dtypes, ours promote."""
