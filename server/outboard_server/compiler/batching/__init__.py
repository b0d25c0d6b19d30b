"""Batching, which turns the values of one example into those of many.

`forward` walks the graph, and applies the table in `rules`.
"""

# These modules add to the table.
from outboard_server.compiler.batching import gradients, linear, loops  # noqa: F401
