"""Outboard as an `onnx.backend`. Unlike the rest of the client, this needs the onnx package.

Models run on the server at OUTBOARD_ADDRESS or, without one, on an embedded server.
"""

import functools
import os
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from outboard._src.client import Client, connect, embedded
from outboard_protocol.errors import DeviceError

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


@functools.cache
def _client(address: str | None, process: int) -> Client:
    """Return the client for an address. `process` is a key, so that a forked child has its own."""
    client = connect(address) if address else embedded()
    # At exit, finalizers run newest first: this one after the models', and before the server's.
    weakref.finalize(client, client.close)
    return client


def _current_client() -> Client:
    return _client(os.environ.get("OUTBOARD_ADDRESS"), os.getpid())


class Prepared(base.BackendRep):
    """A model in a workspace of its own, which `close()` deletes.

    If this object is dropped instead, the next `prepare` deletes the workspace. At the latest, the
    server does when this process ends, however it ends.
    """

    def __init__(self, client: Client, model: onnx.ModelProto) -> None:
        workspace, self.close = client._private_workspace("onnx-backend-", self)
        try:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "model.onnx")
                path.write_bytes(model.SerializeToString())
                self._model = workspace.load_onnx(path)
        except BaseException:
            self.close()
            raise
        self._output_names = [output.name for output in model.graph.output]

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run on arrays given in order or by name. The outputs can be indexed either way too."""
        if isinstance(inputs, Mapping):
            outputs = self._model(**inputs)
        else:
            outputs = self._model(*([inputs] if isinstance(inputs, np.ndarray) else inputs))
        names = self._output_names
        return base.namedtupledict("Outputs", names)(*(outputs[name] for name in names))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Any server takes "CPU", the interface's default, and computes on its own device."""
        kind = device.partition(":")[0].lower()
        return kind == "cpu" or (kind == "cuda" and _current_client().device.startswith(kind))

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> Prepared:
        if not cls.supports_device(device):
            raise DeviceError(f"the server computes on {_current_client().device}, not {device}")
        return Prepared(_current_client(), model)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype, tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        names = list(filter(None, node.input))
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(names, inputs, strict=False))
        untyped = onnx.helper.make_empty_tensor_value_info
        declared = [
            onnx.helper.make_tensor_value_info(
                name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
            )
            for name, array in inputs.items()
        ]
        outputs = [untyped(name) for name in node.output if name]
        version = kwargs.get("opset_version", onnx.defs.onnx_opset_version())
        model = onnx.helper.make_model(
            onnx.helper.make_graph([node], node.op_type, declared, outputs),
            opset_imports=[onnx.helper.make_opsetid(node.domain, version)],
        )
        return cls.run_model(model, inputs, device)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
