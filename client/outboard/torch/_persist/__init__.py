"""Keeps the state of modules, optimizers and the like in named blobs."""
