"""The limits on what a client may send. The server enforces them; the client checks early."""

from outboard.errors import InvalidArgumentError, LimitError, quoted

MAX_NAME_LENGTH = 1024  # characters, of a blob or of anything in a graph
MAX_WORKSPACE_NAME_LENGTH = 128
MAX_RANK = 16
MAX_ELEMENTS = 2**56  # far beyond any memory, but it keeps byte counts within 64 bits
MAX_GRAPH_NODES = 200_000  # subgraphs included
MAX_GRAPH_BYTES = 32 << 20  # not counting constants, which only memory limits
MAX_GRAPH_NESTING = 16
MAX_ERROR_BYTES = 1500  # percent-encoded, it must stay below gRPC's 8 KB of metadata


def check_name(name: object, kind: str, max_length: int = MAX_NAME_LENGTH) -> str:
    if not isinstance(name, str):
        raise InvalidArgumentError(f"a {kind}'s name must be a str, not {type(name).__name__}")
    if not name:
        raise InvalidArgumentError(f"a {kind}'s name cannot be empty")
    if len(name) > max_length:
        raise LimitError(f"the {kind} name {quoted(name)} is longer than {max_length} characters")
    try:
        name.encode()
    except UnicodeEncodeError:
        raise InvalidArgumentError(f"the {kind} name {quoted(name)} is not Unicode text") from None
    return name


def check_workspace_name(name: object) -> str:
    name = check_name(name, "workspace", MAX_WORKSPACE_NAME_LENGTH)
    if "/" in name or not name.isprintable():
        raise InvalidArgumentError(
            f"the workspace name {quoted(name)} must be printable and have no '/'"
        )
    return name


def check_graph_size(nbytes: int) -> None:
    if nbytes > MAX_GRAPH_BYTES:
        raise LimitError(f"a graph of {nbytes:,} bytes is past the limit of {MAX_GRAPH_BYTES:,}")
