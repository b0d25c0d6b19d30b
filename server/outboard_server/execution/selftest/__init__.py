"""The self-test: a GPU is used only if it computes a set of small programs as the CPU does.

We cannot try every card, driver and library version that users have, so each server tries its own.
"""
