"""Reverse-mode differentiation of primitives."""

from outboard_server.gradients.backward import gradients

__all__ = ["gradients"]
