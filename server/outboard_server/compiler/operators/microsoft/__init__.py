"""ONNX Runtime's operators, which a file has in the domain com.microsoft."""
