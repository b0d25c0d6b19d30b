"""ONNX models and files of tensors."""
