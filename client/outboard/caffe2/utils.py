"""Helpers for Caffe2's messages."""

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
from outboard.errors import InvalidArgumentError

__all__ = [
    "Caffe2TensorToNumpyArray",
    "GetArgumentByName",
    "MakeArgument",
    "NumpyArrayToCaffe2Tensor",
    "ReadProtoFromFile",
    "TryReadProtoWithClass",
]

_M = TypeVar("_M", bound=Message)


def GetArgumentByName(owner: NetDef | OperatorDef, arg_name: str) -> Argument | None:
    return next((argument for argument in owner.arg if argument.name == arg_name), None)


def TryReadProtoWithClass(cls: type[_M], s: str | bytes) -> _M:
    """Parse a message from the text format or the binary one."""
    try:
        return text_format.Parse(s, cls())
    except (text_format.ParseError, UnicodeDecodeError) as error:
        as_text = str(error)
    if isinstance(s, str):
        raise InvalidArgumentError(f"the text is not a {cls.__name__}: {as_text:.200}")
    try:
        return cls.FromString(s)
    except DecodeError:
        raise InvalidArgumentError(
            f"the bytes are not a binary {cls.__name__}, nor one in text ({as_text:.200})"
        ) from None


def ReadProtoFromFile(cls: type[_M], filename: str | Path) -> _M:
    return TryReadProtoWithClass(cls, Path(filename).read_bytes())
