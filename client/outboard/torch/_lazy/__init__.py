"""Records operators, and sends them to the server together. It knows nothing of PyTorch's own."""
