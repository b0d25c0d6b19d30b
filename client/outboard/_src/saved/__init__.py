"""Functions that are kept in a workspace by name. See protos/outboard/v1/functions.proto."""

from outboard._src.saved.loaded import Handle
from outboard._src.saved.storage import delete, names, save

__all__ = ["Handle", "delete", "names", "save"]
