"""The primitives on NumPy (`cpu`) and on CuPy (`cuda`), behind one `Backend` interface."""
