"""The methods of a workspace that deal in jobs."""

from outboard.transport.remote import RemoteWorkspace


class JobMethods:
    _remote: RemoteWorkspace
