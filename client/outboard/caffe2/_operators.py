"""Builds OperatorDef messages."""

from collections.abc import Iterable
from typing import Any

from outboard._src.tracing.source import user_line
from outboard.caffe2 import scope
from outboard.caffe2._arguments import MakeArgument
from outboard.caffe2._blobs import Blobs, references
from outboard.caffe2.caffe2_pb2 import Argument, DeviceOption, OperatorDef


def CreateOperator(
    operator_type: str,
    inputs: Blobs,
    outputs: Blobs,
    name: str = "",
    control_input: Blobs | None = None,
    device_option: DeviceOption | None = None,
    arg: Iterable[Argument] | None = None,
    engine: str | None = None,
    debug_info: str | None = None,
    **kwargs: Any,
) -> OperatorDef:
    """Make an operator in the current scopes. Other keywords, unless None, are its arguments."""
    op = OperatorDef(
        type=operator_type,
        name=name,
        input=map(str, references(inputs)),
        output=map(str, references(outputs)),
        control_input=map(str, references(control_input or ())),
        device_option=scope.CurrentDeviceScope() if device_option is None else device_option,
        arg=arg,
        engine=engine,
        debug_info=debug_info or user_line(),
    )
    if (random_seed := kwargs.pop("random_seed", None)) is not None:
        op.device_option.random_seed = random_seed
    op.arg.extend(MakeArgument(key, value) for key, value in kwargs.items() if value is not None)
    return op
