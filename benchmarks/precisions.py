"""The precisions that both sides compute in."""

from typing import NamedTuple


class Precision(NamedTuple):
    name: str
    tolerance: float  # on the difference between two sides' results, over the largest of them
    tf32: bool = False
    autocast: str | None = None


FLOAT32 = Precision("float32", 1e-3)
TF32 = Precision("tf32", 1e-2, tf32=True)
BFLOAT16 = Precision("bfloat16", 2e-2, autocast="bfloat16")

PRECISIONS = {precision.name: precision for precision in (FLOAT32, TF32, BFLOAT16)}
