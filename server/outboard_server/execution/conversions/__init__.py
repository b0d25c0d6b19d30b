"""Converts weights once, and not at each run, for as long as they do not change.

A conversion is the part of a program that computes a large operand of a product from blobs alone,
as by rounding or dequantising a weight. Its result is called a copy. `finding` finds conversions,
`copies` keeps those results that are worth it, and `reading` has programs use them.
"""
