"""Reading a blob of another workspace."""

from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import ForeignBlob, Value
from outboard_server.compiler.scope import Scope


@operator("outboard", "ReadForeign")
def read_foreign(*, workspace: str, blob: str, scope: Scope) -> Value:
    """A blob of the workspace "owner/name", which whoever runs the graph must be able to read."""
    return scope.foreign(ForeignBlob(workspace, blob))
