"""The CuPy back end. Only `cupy_driver` and `libraries` need a GPU, or import CuPy."""
