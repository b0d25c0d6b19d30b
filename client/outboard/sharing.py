"""The methods of a workspace that share and fork it."""

from outboard.transport.remote import RemoteWorkspace


class SharingMethods:
    _remote: RemoteWorkspace
