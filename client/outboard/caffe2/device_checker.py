"""Checks that operators and nets give the same results on each of the server's devices."""

import copy
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from outboard.caffe2 import core, workspace
from outboard.caffe2._net import as_net_def
from outboard.caffe2.caffe2_pb2 import DeviceOption, NetDef, OperatorDef
from outboard_protocol.caffe2 import dataflow

_log = logging.getLogger(__name__)


class DeviceChecker:
    """Compares each device with the first, to within `threshold`, absolute plus relative."""

    def __init__(self, threshold: float, device_options: Iterable[DeviceOption]) -> None:
        self._threshold = threshold
        self._device_options = list(device_options)

    def CheckSimple(
        self,
        op: OperatorDef,
        inputs: Sequence[np.ndarray],
        outputs_to_check: Iterable[int],
        input_device_options: object = None,  # ignored, as blobs go where they are needed
    ) -> bool:
        """Return whether the outputs at these positions agree. A difference is logged."""
        feeds = dict(zip(op.input, inputs, strict=True))
        return self.CheckNet(NetDef(op=[op]), feeds, [op.output[i] for i in outputs_to_check])

    def CheckNet(
        self,
        net: core.Net | NetDef,
        inputs: Mapping[Any, np.ndarray] | None = None,
        blobs_to_check: Iterable[Any] | None = None,
        ignore: Iterable[Any] | None = None,
    ) -> bool:
        """Return whether these blobs agree: by default, all that the net writes."""
        proto = as_net_def(net)
        if blobs_to_check is None:
            blobs_to_check = [name for op in proto.op for name in op.output]
        names = sorted(set(map(str, blobs_to_check)) - set(map(str, ignore or ())))
        results = [_run(proto, option, inputs or {}, names) for option in self._device_options]
        return all(
            self._agree(f"{name} on device {index}", result[name], results[0][name])
            for index, result in enumerate(results[1:], 1)
            for name in names
        )

    def _agree(self, label: str, actual: np.ndarray, expected: np.ndarray) -> bool:
        tolerance = self._threshold if expected.dtype.kind not in "biu" else 0
        try:
            np.testing.assert_allclose(actual, expected, tolerance, tolerance, strict=True)
        except AssertionError as difference:
            _log.warning("%s differs from device 0: %s", label, difference)
            return False
        return True


def _run(
    net: NetDef, option: DeviceOption, inputs: Mapping[Any, np.ndarray], names: list[str]
) -> dict[str, np.ndarray]:
    placed = copy.deepcopy(net)
    _place(placed, option)
    with workspace.ScratchWorkspace():
        for name, value in inputs.items():
            workspace.FeedBlob(name, value)
        workspace.RunNetOnce(placed)
        return {name: workspace.FetchBlob(name) for name in names}


def _place(net: NetDef, option: DeviceOption) -> None:
    net.device_option.CopyFrom(option)
    for op in net.op:
        op.device_option.CopyFrom(option)
        for subnet in dataflow.subnets(op):
            _place(subnet, option)
