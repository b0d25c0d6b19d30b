"""Batching, which turns the values of one example into those of many.

`forward` walks the graph, and applies the table in `rules`.
"""

from outboard_server.compiler.batching import linear, loops  # noqa: F401  They add to the table.
