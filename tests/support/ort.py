"""ONNX Runtime as the reference for a single operator."""

import numpy as np
from onnx import TensorProto, helper

from support.servers import need_module
from support.table import F32, F64, Sample, T, node

OPSETS = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]


def reference(name, outputs=1, /, **attributes):
    """A function like `node`'s, on the host. It computes float64 as float32."""
    prefix, _, name = name.rpartition(".")
    domain = {"": "", "microsoft": "com.microsoft"}[prefix]

    def run(*inputs):
        names = ["" if x is None else f"x{k}" for k, x in enumerate(inputs)]
        arrays = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
        feeds = {name: x.astype(F32) if x.dtype == F64 else x for name, x in arrays.items()}
        results = [f"y{k}" for k in range(outputs)]
        graph = helper.make_graph(
            [helper.make_node(name, names, results, domain=domain, **attributes)],
            name,
            [
                helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
                for n, x in feeds.items()
            ],
            [_output(name, result) for result in results],
        )
        model = helper.make_model(graph, opset_imports=OPSETS, ir_version=10)
        session = need_module("onnxruntime").InferenceSession(model.SerializeToString())
        return session.run(None, feeds)

    return run


def _output(operator, name):
    if (operator, name) == ("MultiHeadAttention", "y3"):  # ONNX Runtime infers no type for this.
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
    return helper.make_empty_tensor_value_info(name)


def agreement(name, *inputs, outputs=1, gradient=False, **attributes):
    """A sample in float32 whose reference is ONNX Runtime."""
    ours, theirs = node(name, outputs, **attributes), reference(name, outputs, **attributes)
    return Sample(ours, theirs, *inputs, dtypes=(F32,), gradient=gradient)


def unsigned(*shape):
    return T(*shape, low=0, high=256, dtype=np.uint8)


def signed(*shape):
    return T(*shape, low=-128, high=128, dtype=np.int8)


def scales(*shape):
    return T(*shape, low=0.01, high=0.02, dtype=F32)
