"""Reading a blob of another workspace."""

from outboard_server.compiler.graph.module import ForeignRead
from outboard_server.compiler.operators.registry import Texts, operator
from outboard_server.compiler.primitives import ForeignBlob, Value
from outboard_server.compiler.scope import Scope


@operator("outboard", "ReadForeign", reads_foreign=ForeignRead)
def read_foreign(
    *, workspace: str, blob: str, model_version: str = "", authors: Texts = (), scope: Scope
) -> Value:
    """A blob of the workspace "owner/name", which whoever runs the graph must be able to read.

    So must its `authors`, to whom the server adds each user who saves it in a function.
    With a `model_version` in hex, the graph is stale unless the blob's model has that version.
    """
    return scope.foreign(ForeignBlob(workspace, blob))
