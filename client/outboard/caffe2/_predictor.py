"""Runs a saved model."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from outboard.caffe2 import _state
from outboard.caffe2._blobs import blob_name
from outboard.caffe2._net import as_net_def
from outboard.caffe2._state import FrozenNet, OpenWorkspace
from outboard_protocol import wire
from outboard_protocol.errors import InvalidArgumentError, quoted, suggestion


class Predictor:
    """Runs a model in a private workspace. Each net is a Net, a NetDef, or one as bytes or text."""

    def __init__(self, init_net: Any, predict_net: Any) -> None:
        self._net = copy.deepcopy(as_net_def(predict_net))
        if not self._net.external_output:
            raise InvalidArgumentError(
                "the predict net has no external outputs; give the whole net, after the init "
                "net, and declare its results with AddExternalOutput"
            )
        self._by_inputs: dict[tuple[str, ...], FrozenNet] = {}
        self._workspace = OpenWorkspace(_state.current().client)
        self._workspace.graph_of(FrozenNet(as_net_def(init_net))).run([])

    def run(self, inputs: Sequence[Any] | Mapping[Any, Any]) -> list[np.ndarray]:
        """Return the external outputs. `inputs` is the first external inputs, or a dict by name."""
        feeds = self._by_name(inputs)
        names = tuple(feeds)
        if names not in self._by_inputs:
            self._by_inputs[names] = FrozenNet(self._net, names, self._net.external_output)
        net, arrays = self._by_inputs[names], list(map(wire.as_array, feeds.values()))
        return self._workspace.graph_of(net).run(arrays, net.options)

    def _by_name(self, inputs: Sequence[Any] | Mapping[Any, Any]) -> dict[str, Any]:
        declared = list(self._net.external_input)
        if isinstance(inputs, Mapping):
            feeds = {blob_name(blob): value for blob, value in inputs.items()}
            known = {*declared, *(name for op in self._net.op for name in op.input)}
            for name in feeds.keys() - known:
                hint = suggestion(name, known)
                raise InvalidArgumentError(f"the net has no input {quoted(name)}{hint}")
            return feeds
        if not isinstance(inputs, list | tuple):
            raise InvalidArgumentError(
                f"give a list or a dict of arrays, not {type(inputs).__name__}"
            )
        if len(inputs) > len(declared):
            raise InvalidArgumentError(
                f"got {len(inputs)} inputs, but the net has {len(declared)} external inputs"
            )
        return dict(zip(declared, inputs, strict=False))
