"""Takes each call that PyTorch makes on the device, and records it."""
