"""How an optimizer's blobs are named, so that the server can delete them with their model."""

import re

# The blob "PARAMETER/LABEL.PART" holds one of these parts of the state of the optimizer LABEL.
PARTS = (
    "velocity", "mean", "square", "master", "gradient_sum", "has_gradient", "member",
    "record", "lr", "steps", "missed", "accumulated",
    "loss_scale", "scales_loss", "finite_streak", "skipped_steps",
)  # fmt: skip
_STATE_BLOB = re.compile(rf"(.+)/[^/]+\.(?:{'|'.join(PARTS)})", re.DOTALL)


def parameter_of(blob: str) -> str | None:
    """The parameter beside which a blob of an optimizer's state lies. None for any other blob."""
    match = _STATE_BLOB.fullmatch(blob)
    return match[1] if match else None
