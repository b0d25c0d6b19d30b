"""The models, each in PyTorch and in Outboard, with the same seeded weights."""
