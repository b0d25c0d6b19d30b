"""Helpers for Caffe2's messages."""

import codecs
from pathlib import Path
from typing import TypeVar

from google.protobuf import text_format
from google.protobuf.message import DecodeError, Message

from outboard.caffe2._arguments import (
    Caffe2TensorToNumpyArray,
    MakeArgument,
    NumpyArrayToCaffe2Tensor,
)
from outboard.caffe2.caffe2_pb2 import Argument, NetDef, OperatorDef
from outboard_protocol.disk import as_path, lookalike
from outboard_protocol.errors import InvalidArgumentError

__all__ = [
    "Caffe2TensorToNumpyArray", "GetArgumentByName", "MakeArgument", "NumpyArrayToCaffe2Tensor",
    "ReadProtoFromFile", "TryReadProtoWithClass",
]  # fmt: skip

_M = TypeVar("_M", bound=Message)


def GetArgumentByName(owner: NetDef | OperatorDef, arg_name: str) -> Argument | None:
    return next((argument for argument in owner.arg if argument.name == arg_name), None)


def TryReadProtoWithClass(cls: type[_M], s: str | bytes) -> _M:
    """Parse a message from the text format or the binary one."""
    try:
        return text_format.Parse(_as_text(s), cls())
    except (text_format.ParseError, UnicodeDecodeError) as error:
        problem = "".join(filter(str.isprintable, str(error)[:200]))
    if isinstance(s, str):
        raise InvalidArgumentError(
            f"the str is not a {cls.__name__} (give a file's contents, not its name): {problem}"
        )
    try:
        return cls.FromString(s)
    except DecodeError:
        raise InvalidArgumentError(
            f"the bytes are neither a whole binary {cls.__name__} nor one in text ({problem})"
        ) from None


def _as_text(s: str | bytes) -> str:
    """Decode text, and drop the byte-order mark that programs on Windows put first."""
    if isinstance(s, bytes):
        s = s.decode("utf-16" if s.startswith(codecs.BOM_UTF16_LE) else "utf-8")
    return s.removeprefix("\ufeff")


def ReadProtoFromFile(cls: type[_M], filename: str | Path) -> _M:
    """Read a message from a file in the text format or the binary one."""
    path = as_path(filename)
    try:
        return TryReadProtoWithClass(cls, path.read_bytes())
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"cannot read {path}: {lookalike(path) or error}") from None
