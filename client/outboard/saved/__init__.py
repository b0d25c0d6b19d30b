"""Functions that are kept in a workspace by name. See protos/outboard/v1/functions.proto."""

from outboard.saved.handle import Handle
from outboard.saved.storage import delete, names, save

__all__ = ["Handle", "delete", "names", "save"]
