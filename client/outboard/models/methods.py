"""The methods of a workspace that deal in models and files."""

from outboard.transport.remote import RemoteWorkspace


class ModelMethods:
    _remote: RemoteWorkspace
