"""The name prefix and the device option that new blobs and operators get, in each thread."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TypeVar

from outboard.caffe2.caffe2_pb2 import DeviceOption
from outboard_protocol.errors import InvalidArgumentError

_NAMESCOPE_SEPARATOR = "/"  # Scripts read it under this name.

_T = TypeVar("_T")
_prefix: ContextVar[str] = ContextVar("prefix", default="")
_device: ContextVar[DeviceOption | None] = ContextVar("device", default=None)


def CurrentNameScope() -> str:
    """Return the prefix that new blob names get, such as "tower/", or ""."""
    return _prefix.get()


def CurrentDeviceScope() -> DeviceOption | None:
    """Return the device option that new operators get, or None."""
    return _device.get()


def NameScope(prefix: str, reset: bool = False) -> contextlib.AbstractContextManager[None]:
    """Put "prefix/" before blob names given as strings. `reset` drops the enclosing prefixes."""
    if not isinstance(prefix, str):
        raise InvalidArgumentError(f"a name scope must be a str, not {type(prefix).__name__}")
    own = prefix + _NAMESCOPE_SEPARATOR if prefix else ""
    return _holding(_prefix, own if reset else _prefix.get() + own)


def EmptyNameScope() -> contextlib.AbstractContextManager[None]:
    """Drop the enclosing name scopes for a block."""
    return _holding(_prefix, "")


def DeviceScope(
    scope: DeviceOption | None, node_name: str | None = None
) -> contextlib.AbstractContextManager[None]:
    """Set the device option of the operators that a block creates without one."""
    if not isinstance(scope, DeviceOption) and not (scope is None and node_name):
        raise InvalidArgumentError(f"a device scope needs a DeviceOption, not {scope!r:.80}")
    option = DeviceOption(node_name=node_name)
    if scope is not None:
        option.MergeFrom(scope)
    return _holding(_device, option)


def EmptyDeviceScope() -> contextlib.AbstractContextManager[None]:
    """Drop the enclosing device scope for a block."""
    return _holding(_device, None)


@contextlib.contextmanager
def _holding(variable: ContextVar[_T], value: _T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
