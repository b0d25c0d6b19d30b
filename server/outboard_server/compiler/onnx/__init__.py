"""ONNX models: reading them into graphs and blobs, and writing them back."""
