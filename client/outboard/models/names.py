"""What a model may be called. Client and server both check it."""

from outboard import limits
from outboard.errors import InvalidArgumentError, quoted

MAX_MODEL_NAME_LENGTH = 256


def check_model_name(name: object) -> str:
    name = limits.check_name(name, "model", MAX_MODEL_NAME_LENGTH)
    if "/" in name:  # or one model's blobs could be named like another's
        raise InvalidArgumentError(f"the model name {quoted(name)} cannot have a '/'")
    return name
