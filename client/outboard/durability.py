"""The methods of a workspace that save and restore it."""

from outboard.transport.remote import RemoteWorkspace


class DurabilityMethods:
    _remote: RemoteWorkspace
