"""An origin, such as "MatMul at train.py:14", says where in the user's program an error arose."""

from outboard_protocol.errors import Error, quoted

_LOCATED = "located"


def describe_origin(operator: str, source: str) -> str:
    operator, source = (
        text if len(text) <= 200 and text.isprintable() else quoted(text)
        for text in (operator, source)
    )
    return f"{operator} at {source}" if source else operator


def split_origin(origin: str) -> tuple[str, str]:
    """Return the operator and the source that `describe_origin` has joined."""
    operator, _, source = origin.partition(" at ")
    return operator, source


def locate(error: Error, origin: str) -> Error:
    """Prefix the error's message with `origin`, unless a nested operator has located it."""
    if _LOCATED not in getattr(error, "__notes__", ()):
        error.args = (f"{origin}: {error}",)
        error.add_note(_LOCATED)
    return error
