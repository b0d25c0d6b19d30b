"""Generating tokens with a model that is a decoder."""
