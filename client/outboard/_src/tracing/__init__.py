"""Records operations on tensors as a graph."""
