"""The commands that an operator runs on a box, and the process behind `outboard.embedded()`."""
