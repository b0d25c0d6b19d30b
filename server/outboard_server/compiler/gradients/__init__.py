"""Reverse-mode differentiation of primitives."""

from outboard_server.compiler.gradients.absence import find_absent
from outboard_server.compiler.gradients.backward import gradients

__all__ = ["find_absent", "gradients"]
