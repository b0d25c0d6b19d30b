"""Maps Caffe2's device options to the devices of an Outboard server."""

from collections.abc import Collection, Iterable, Iterator

from outboard.caffe2 import caffe2_pb2
from outboard.caffe2.caffe2_pb2 import DeviceOption, NetDef
from outboard_protocol.errors import DeviceError

_ON_CPU = (caffe2_pb2.CPU, caffe2_pb2.MKLDNN, caffe2_pb2.IDEEP)
_CONTROL_OPERATORS = ("CreateScope", "Differentiate", "Do", "If", "While")


def device_of(option: DeviceOption | None, available: Collection[str]) -> str:
    """Return the server's name for the device, or "" if the option sets only a random seed."""
    if option is None or (option.HasField("random_seed") and not option.HasField("device_type")):
        return ""
    if option.device_type in _ON_CPU:
        return "cpu"
    if option.device_type != caffe2_pb2.CUDA:
        raise DeviceError(f"the device type {option.device_type} is not supported; use CPU or CUDA")
    device = f"cuda:{option.device_id}"
    if device not in available:
        raise DeviceError(f"the server has no {device}, only {' and '.join(available)}")
    return device


def device_for(nets: Iterable[NetDef], available: Collection[str]) -> str:
    """Return the device that all operators ask for, or "" if they differ: then they are hints."""
    devices = {device for net in nets for device in _requested(net, "", available)}
    return devices.pop() if len(devices) == 1 else ""


def _requested(net: NetDef, outer: str, available: Collection[str]) -> Iterator[str]:
    def own(message: NetDef | caffe2_pb2.OperatorDef) -> str:
        option = message.device_option if message.HasField("device_option") else None
        return device_of(option, available)

    for op in net.op:
        device = own(op) or own(net) or outer
        if op.type not in _CONTROL_OPERATORS:
            yield device
        for argument in op.arg:
            if argument.HasField("n"):
                yield from _requested(argument.n, device, available)
