"""`outboard.torch.function`, which records a whole step once and runs it as one instruction.

`recorder.py` runs the step's Python code, and `recording.py` says what is kept of it.
"""
