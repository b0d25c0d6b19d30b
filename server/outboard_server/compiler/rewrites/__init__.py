"""The rewrite stage, between gradients and planning: small rules that find a cheaper equivalent.

Each module holds the rules of one topic. A primitive's rules are tried in the order of this list.
"""

# isort: off
import outboard_server.compiler.rewrites.attention
import outboard_server.compiler.rewrites.packed
import outboard_server.compiler.rewrites.sparse
import outboard_server.compiler.rewrites.slices
import outboard_server.compiler.rewrites.custom_gradients
import outboard_server.compiler.rewrites.branches  # noqa: F401
from outboard_server.compiler.rewrites.registry import rewritten

__all__ = ["rewritten"]
