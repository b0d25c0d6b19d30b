"""Converts weights once, and not at each run, for as long as they do not change.

A conversion is the part of a program that computes a large operand of a product from blobs alone,
as by rounding or dequantising a weight. Its result is called a copy. `finding` takes conversions
out of programs, and `copies` decides which results are worth keeping, and keeps them.
"""
