"""Runs calls that change nothing, several at once where they have queued."""

from outboard_server.state.batching.batcher import Answer, Batcher

__all__ = ["Answer", "Batcher"]
