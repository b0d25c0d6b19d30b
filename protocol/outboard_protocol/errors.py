"""The one catalogue of errors. The server raises these, and the client raises them again."""

import difflib
import itertools
import re
from collections.abc import Iterable
from typing import ClassVar

from grpc import StatusCode

__all__ = [
    "AuthenticationError", "BlobNotFoundError", "CancelledError", "DataDependentError",
    "DeadlineError", "DeviceError", "DtypeError", "Error", "GraphError", "GraphNotFoundError",
    "IndexOutOfRangeError", "InternalError", "InvalidArgumentError", "LimitError", "NotFoundError",
    "OutOfMemoryError", "ProtocolError", "ShapeError", "StaleGraphError", "TracingError",
    "UnavailableError", "WorkspaceNotFoundError",
    "AutogradError", "CheckError", "FunctionNotFoundError", "TensorNotFoundError",
    "CheckpointNotFoundError", "JobNotFoundError", "ModelNotFoundError", "PermissionDeniedError",
    "QuotaError", "ResultLostError", "RolledBackError", "StorageError", "UnsupportedError",
]  # fmt: skip

BY_REASON: dict[str, type["Error"]] = {}

# A terminal would obey or hide these. Joiners are not among them, as Persian and emoji need those.
_UNSAFE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u2028\u2029"  # control characters, and other ends of lines
    r"\u061c\u200e\u200f\u202a-\u202e\u2066-\u206f"  # changes of direction
    r"\u200b\u2060-\u2065\ufeff\ufff9-\ufffb\U000e0000-\U000e007f"  # invisible characters
    r"\ud800-\udfff]+"  # surrogates, which may be written as any raw byte
)


class Error(RuntimeError):
    """Whatever goes wrong in Outboard. The call changed nothing, unless `took_effect` says so."""

    reason: ClassVar[str] = "INTERNAL"
    status: ClassVar[StatusCode] = StatusCode.INTERNAL

    def __init__(self, *args: object) -> None:
        """A message may hold another user's text, so it is always made one harmless line."""
        super().__init__(*[escaped(arg) if isinstance(arg, str) else arg for arg in args])

    def __init_subclass__(cls, reason: str = "", status: StatusCode | None = None) -> None:
        cls.status = status or cls.status
        if reason:
            cls.reason, BY_REASON[reason] = reason, cls


class InternalError(Error, reason="INTERNAL"):
    """A fault in the server. Its log has the details."""


class InvalidArgumentError(Error, reason="INVALID_ARGUMENT", status=StatusCode.INVALID_ARGUMENT):
    """A name, an attribute or some data is not acceptable."""


class GraphError(InvalidArgumentError, reason="INVALID_GRAPH"):
    """A graph is malformed, or has an unknown operator or attribute."""


class ShapeError(InvalidArgumentError, reason="SHAPE"):
    """Shapes or axes do not fit an operator."""


class DtypeError(InvalidArgumentError, reason="DTYPE"):
    """A dtype does not fit an operator or a blob."""


class IndexOutOfRangeError(InvalidArgumentError, reason="INDEX_OUT_OF_RANGE"):
    """An index or a class label lies outside its axis."""


class LimitError(InvalidArgumentError, reason="LIMIT_EXCEEDED"):
    """Something is larger or deeper than the server's fixed limits allow."""


class UnsupportedError(InvalidArgumentError, TypeError):
    """A NumPy function, or one of its options, cannot run on the server."""


class TracingError(InvalidArgumentError):
    """Python code did something with a traced tensor that a graph cannot record."""


class DataDependentError(TracingError, reason="DATA_DEPENDENT"):
    """A shape was asked for that only a run can tell."""


class OutOfMemoryError(Error, reason="OUT_OF_MEMORY", status=StatusCode.RESOURCE_EXHAUSTED):
    """The server's host or device has no room."""


class QuotaError(OutOfMemoryError, reason="QUOTA_EXCEEDED"):
    """The user's share of memory or disk has no room."""


class NotFoundError(Error, status=StatusCode.NOT_FOUND):
    """The server has nothing of that name."""


class WorkspaceNotFoundError(NotFoundError, reason="WORKSPACE_NOT_FOUND"):
    """The workspace has been deleted, or was never opened."""


class BlobNotFoundError(NotFoundError, reason="BLOB_NOT_FOUND"):
    """The workspace has no such blob."""


class GraphNotFoundError(NotFoundError, reason="GRAPH_NOT_FOUND"):
    """The server has forgotten a graph. The SDK registers it again."""


class TensorNotFoundError(NotFoundError, reason="TENSOR_NOT_FOUND"):
    """An eager tensor has been freed, because its client was out of touch for too long."""


class FunctionNotFoundError(NotFoundError, reason="FUNCTION_NOT_FOUND"):
    """The workspace has no saved function of that name."""


class ModelNotFoundError(NotFoundError, reason="MODEL_NOT_FOUND"):
    """The workspace has no model of that name."""


class CheckpointNotFoundError(NotFoundError, reason="CHECKPOINT_NOT_FOUND"):
    """The workspace has no checkpoint of that name."""


class JobNotFoundError(NotFoundError, reason="JOB_NOT_FOUND"):
    """The workspace has no such job."""


class CheckError(Error, reason="CHECK_FAILED", status=StatusCode.ABORTED):
    """`check`, `check_gradients` or `find_nans` found what it was looking for."""


class AutogradError(InvalidArgumentError):
    """An eager tensor lacks the history that a gradient needs."""


class StaleGraphError(Error, reason="STALE_GRAPH", status=StatusCode.FAILED_PRECONDITION):
    """A blob, model or saved function is no longer as a graph assumes. The SDK traces again."""


class CancelledError(Error, reason="CANCELLED", status=StatusCode.CANCELLED):
    """The call was stopped before it committed."""


class DeadlineError(Error, reason="DEADLINE_EXCEEDED", status=StatusCode.DEADLINE_EXCEEDED):
    """The call ran out of time."""


class ProtocolError(Error, reason="PROTOCOL", status=StatusCode.FAILED_PRECONDITION):
    """The other side speaks another protocol, or another version of ours."""


class AuthenticationError(Error, reason="UNAUTHENTICATED", status=StatusCode.UNAUTHENTICATED):
    """The token is missing or wrong."""


class PermissionDeniedError(Error, reason="PERMISSION_DENIED", status=StatusCode.PERMISSION_DENIED):
    """The workspace is another user's, who has not granted this kind of access."""


class RolledBackError(Error, reason="ROLLED_BACK", status=StatusCode.DATA_LOSS):
    """A crash undid changes that this client had seen succeed. It is raised once."""


class ResultLostError(Error, reason="RESULT_LOST", status=StatusCode.DATA_LOSS):
    """The call did take effect, but the client was away for too long to get its result."""


class StorageError(Error, reason="STORAGE", status=StatusCode.DATA_LOSS):
    """A snapshot is damaged, or could not be written."""


class UnavailableError(Error, reason="UNAVAILABLE", status=StatusCode.UNAVAILABLE):
    """The server cannot be reached. If it was lost during a call, that call may have committed."""


class DeviceError(Error, reason="DEVICE"):
    """The device is missing or has failed."""

    def __init__(self, message: str = "") -> None:
        """A compiler's report keeps its lines. They are indented, so none passes for a message."""
        first, *others = map(escaped, message.split("\n"))
        self.args = ("\n".join([first, *(f"  {line.removeprefix('  ')}" for line in others)]),)


def escaped(text: str) -> str:
    """Make text one line that a terminal will only show. Escaping it again changes nothing."""
    return _UNSAFE.sub(lambda unsafe: ascii(unsafe[0])[1:-1], text)


def quoted(text: str) -> str:
    """Quote a user's text for a message, and cut it short enough to leave room for the cause."""
    return repr(text) if len(text) <= 80 else f"{text[:60]!r}... ({len(text):,} characters)"


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return "; did you mean ...?" if a known name is near this one, and otherwise nothing."""
    # Comparing takes quadratic time, so look at the tails of a bounded number of names.
    by_tail = {candidate[-64:].lower(): candidate for candidate in itertools.islice(known, 5000)}
    nearest = difflib.get_close_matches(name[-64:].lower(), by_tail, n=1, cutoff=0.65)
    return f"; did you mean {quoted(by_tail[nearest[0]])}?" if nearest else ""
