"""NumPy's own functions on tensors. Each runs on the server, or raises an error that names it."""

# Importing these registers their functions.
from outboard._src.numpy_api import arranging, elementwise, host, linear, statistics  # noqa: F401
from outboard._src.numpy_api.dispatch import call_function
from outboard._src.numpy_api.ufuncs import call_ufunc

__all__ = ["call_function", "call_ufunc"]
