"""Mathematics that operators of several domains share, composed of primitives.

Operators call a function through its module, as in `activations.softmax(x, -1)`.
"""
