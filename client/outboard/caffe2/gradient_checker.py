"""Checks gradients against finite differences. Checks run in private workspaces."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from outboard.caffe2 import core, workspace
from outboard.caffe2._finite_differences import estimate_gradient
from outboard.caffe2.caffe2_pb2 import DeviceOption, NetDef, OperatorDef
from outboard_protocol.caffe2 import dataflow
from outboard_protocol.errors import InvalidArgumentError, quoted

_log = logging.getLogger(__name__)


class GradientChecker:
    """Checks one operator, to within `threshold`, absolute plus relative."""

    def __init__(
        self,
        stepsize: float,
        threshold: float,
        device_option: DeviceOption | None = None,
        workspace_name: str = "",  # ignored, so that two scripts never share a workspace
        input_device_options: object = None,  # ignored, as blobs go where they are needed
    ) -> None:
        self._stepsize, self._threshold, self._device_option = stepsize, threshold, device_option

    def CheckSimple(
        self,
        op: OperatorDef,
        inputs: Sequence[np.ndarray],
        input_to_check: int,
        outputs_with_grads: Iterable[int],
        grad_ops: Iterable[OperatorDef] | None = None,
        input_device_options: object = None,
    ) -> tuple[bool, np.ndarray, np.ndarray]:
        """Return whether the gradient is right, the gradient, and its estimate.

        The loss is half the sum of the squares of the chosen outputs. `grad_ops`, if given, are
        checked in place of our own gradient: they read `Y_grad` and write `X_grad`.
        """
        forward = NetDef(name="gradient_check", op=[op], device_option=self._device_option)
        if self._device_option is not None:
            forward.op[0].device_option.CopyFrom(self._device_option)
        feeds = dict(zip(op.input, map(np.asarray, inputs), strict=True))
        name, outputs = op.input[input_to_check], [op.output[i] for i in outputs_with_grads]
        estimate = estimate_gradient(forward, feeds, name, outputs, self._stepsize, squared=True)

        net = core.Net(forward)
        blobs = list(map(core.BlobReference, outputs))
        if grad_ops is None:
            gradients = net.AddGradientOperators({y: net.Copy(y, y + "_seed") for y in blobs})
        else:
            for y in blobs:
                net.Copy(y, y + "_grad")
            net.Proto().op.extend(grad_ops)
            gradients = {name: core.BlobReference(name) + "_grad"}
        _, (gradient,) = _run(net, feeds, [], gradients, [name])
        try:
            _require_close(gradient, estimate, self._threshold, f"{op.type}: gradient of {name}")
        except AssertionError as difference:
            _log.warning("%s", difference)
            return False, gradient, estimate
        return True, gradient, estimate


class NetGradientChecker:
    """Checks nets, and raises AssertionError. Other inputs come from the current workspace."""

    @staticmethod
    def Check(
        net: core.Net,
        outputs_with_grad: Iterable[Any],
        input_values: Mapping[Any, np.ndarray],
        input_to_check: Any,
        step_size: float = 0.0001,
        threshold: float = 0.05,
        print_net: bool = True,
    ) -> None:
        """Check the gradient of the sum of the outputs. `print_net` puts the net in a failure."""
        name, outputs = str(input_to_check), list(map(str, outputs_with_grad))
        feeds = _inputs(net, input_values, [name])
        _, (gradient,) = _differentiate(net, feeds, [], outputs, [name])
        estimate = estimate_gradient(net.Proto(), feeds, name, outputs, step_size, squared=False)
        where = f" in\n{net.Proto()}" if print_net else ""
        _require_close(gradient, estimate, threshold, f"gradient of {name}{where}")

    @staticmethod
    def CompareNets(
        nets: Sequence[core.Net],
        outputs: Sequence[Sequence[Any]],
        outputs_with_grad_ids: Sequence[int],
        inputs_with_grads: Iterable[Any],
        input_values: Mapping[Any, np.ndarray] | None = None,
        threshold: float = 1e-7,
    ) -> None:
        """Check that each net has the first one's outputs and gradients."""
        sources = list(map(str, inputs_with_grads))
        labels = [*map(str, outputs[0]), *(f"gradient of {name}" for name in sources)]
        results = []
        for net, blobs in zip(nets, outputs, strict=True):
            feeds, names = _inputs(net, input_values or {}, sources), list(map(str, blobs))
            losses = [names[i] for i in outputs_with_grad_ids]
            values, gradients = _differentiate(net, feeds, names, losses, sources)
            results.append(values + gradients)
        for index, result in enumerate(results[1:], 1):
            for label, actual, expected in zip(labels, result, results[0], strict=True):
                _require_close(actual, expected, threshold, f"{label}, in nets {index} and 0")


def _inputs(
    net: core.Net, given: Mapping[Any, np.ndarray], sources: Sequence[str]
) -> dict[str, np.ndarray]:
    feeds = {str(name): np.asarray(value) for name, value in given.items()}
    wanted = set(sources).union(*map(dataflow.reads, net.Proto().op)) - set(feeds)
    feeds |= {name: workspace.FetchBlob(name) for name in wanted.intersection(workspace.Blobs())}
    for name in sources:
        if name not in feeds:
            raise InvalidArgumentError(f"{quoted(name)} is in neither input_values nor workspace")
    return feeds


def _differentiate(
    net: core.Net,
    feeds: Mapping[str, np.ndarray],
    outputs: Sequence[str],
    losses: Sequence[str],
    sources: Sequence[str],
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    copy = core.Net(net.Proto())
    gradients = copy.AddGradientOperators(list(map(core.BlobReference, losses)))
    return _run(copy, feeds, outputs, gradients, sources)


def _run(
    net: core.Net,
    feeds: Mapping[str, np.ndarray],
    outputs: Sequence[str],
    gradients: Mapping[Any, Any],
    sources: Sequence[str],
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Run the net, and return its outputs and the sources' gradients, zero where it has none."""
    with workspace.ScratchWorkspace():
        for name, value in feeds.items():
            workspace.FeedBlob(name, value)
        workspace.RunNetOnce(net)
        values = workspace.FetchBlobs(outputs)
        return values, [
            workspace.FetchBlob(gradients[x]) if x in gradients else np.zeros_like(feeds[x])
            for x in sources
        ]


def _require_close(actual: np.ndarray, expected: np.ndarray, threshold: float, what: str) -> None:
    if actual.shape != expected.shape:
        raise AssertionError(f"{what}: the shape is {actual.shape}, not {expected.shape}")
    np.testing.assert_allclose(
        actual, expected, rtol=threshold, atol=threshold, equal_nan=False, err_msg=what
    )
