"""The device's tensors: PyTorch's metadata around a storage of ours."""
