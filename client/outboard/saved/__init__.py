"""Functions that are kept in a workspace by name. See protos/outboard/v1/functions.proto."""

from outboard.saved.storage import delete, load, names, save

__all__ = ["delete", "load", "names", "save"]
