"""Runs calls that change nothing, several at once where they have queued."""

from outboard_server.state.batching.batcher import Batcher
from outboard_server.state.batching.reading import Answer

__all__ = ["Answer", "Batcher"]
