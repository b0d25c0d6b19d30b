"""The limits on what a client may send. The server enforces them; the client checks early."""

import re

from outboard_protocol.errors import InvalidArgumentError, LimitError, quoted

MAX_NAME_LENGTH = 1024  # characters, of a blob or of anything in a graph
MAX_WORKSPACE_NAME_LENGTH = 128
MAX_USER_NAME_LENGTH = 64
MAX_MODEL_NAME_LENGTH = 256
MAX_RANK = 16
MAX_ELEMENTS = 2**56  # This is far beyond any memory, but keeps byte counts within 64 bits.
MAX_GRAPH_NODES = 200_000  # subgraphs included
MAX_GRAPH_BYTES = 32 << 20  # not counting constants, which only memory limits
MAX_GRAPH_NESTING = 16
MAX_BUNDLED_STEPS = 1024
MAX_FEEDS = 16_384  # of a step, or of all the steps in a bundle
MAX_MESSAGE_BYTES = 4 << 20
MAX_INFERENCE_BYTES = 128 << 20  # KServe's protocol has all of a request's tensors in one message.
MAX_ERROR_BYTES = 1500  # Even when percent-encoded, this fits gRPC's 8 KB of metadata.

_USER_NAME = re.compile(r"[a-z0-9][a-z0-9._-]*")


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


def check_user_name(name: object) -> str:
    name = check_name(name, "user", MAX_USER_NAME_LENGTH)
    if not _USER_NAME.fullmatch(name):
        raise InvalidArgumentError(
            f"the user name {quoted(name)} must start with a-z or 0-9, and have only those, "
            "'.', '_' and '-'"
        )
    return name


def check_model_name(name: object) -> str:
    name = check_name(name, "model", MAX_MODEL_NAME_LENGTH)
    if "/" in name:  # With a slash, one model's blobs could be named like another's.
        raise InvalidArgumentError(f"the model name {quoted(name)} cannot have a '/'")
    return name


def split_workspace_name(path: object) -> tuple[str, str]:
    """Split "owner/name" into its two parts. For a name alone, the owner is empty."""
    owner, slash, name = check_name(path, "workspace").rpartition("/")
    check_name(name, "workspace", MAX_WORKSPACE_NAME_LENGTH)
    if not name.isprintable() or (slash and not _USER_NAME.fullmatch(owner)):
        raise InvalidArgumentError(
            f"the workspace name {quoted(owner + slash + name)} must be printable and have no '/', "
            "except after its owner's name"
        )
    return owner, name


def check_workspace_name(path: object) -> str:
    return "/".join(filter(None, split_workspace_name(path)))


def check_graph_size(nbytes: int) -> None:
    if nbytes > MAX_GRAPH_BYTES:
        raise LimitError(f"a graph of {nbytes:,} bytes is past the limit of {MAX_GRAPH_BYTES:,}")


def check_feed_count(count: int) -> None:
    if count > MAX_FEEDS:
        raise LimitError(f"{count:,} arrays in one call are past the limit of {MAX_FEEDS:,}")
