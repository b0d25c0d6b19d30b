"""`vmap` equals a Python loop for every operator in the operator table, gradients included."""

from functools import partial

import numpy as np
import pytest

import outboard as ob
from outboard._src.tensor import TracedTensor, name_in
from outboard._src.tracing import trees
from outboard._src.tracing.trace import Trace
from outboard_kernels.cpu import kernels
from outboard_server.compiler import primitives as p
from outboard_server.compiler.batching.rules import RULES
from outboard_server.compiler.gradients import rules as gradients
from outboard_server.compiler.operators import find_operator
from support.graphs import registered
from support.table import F64, TABLE, Sample, assert_close, draw, load, node

load()

SIZE = 2
# The rules see only primitives, which the first samples of all operators cover many times over.
SAMPLES = {name: next(r for r in entry if isinstance(r, Sample)) for name, entry in TABLE.items()}
ON_THE_EMULATED_GPU = list(SAMPLES)[::8]


def test_every_primitive_has_a_rule():
    primitives = {*kernels._EXACT, *kernels._ARITHMETIC, *p.ALIASES, "guard", "transpose", "slice"}
    primitives |= {*gradients.RULES, *gradients.SEVERAL_RULES}
    without_operands = {"constant", "iota"}
    made_after_lowering = {"packed_matmul", "scatter_in_place", "clone"}
    assert set(RULES) == primitives - without_operands - made_after_lowering


def traced(ws, function, inputs):
    with (trace := Trace(ws._remote)).active():
        names = [trace.add_input("", ob.TensorSpec(x.dtype, x.shape), False) for x in inputs]
        results = function(*(TracedTensor(trace, name) for name in names))
        trace.graph.outputs = [name_in(trace, y) for y in trees.flatten(results)[0]]
    return trace.graph


def is_random(graph):
    return any(
        find_operator(node.domain, node.operator).is_random or any(map(is_random, node.subgraphs))
        for node in graph.nodes
    )


def run(ws, graph, inputs):
    """Refuse to go example by example but for a read or a draw, since that hides a faulty rule."""
    (settings,) = (node.attributes for node in graph.nodes if node.operator == "Vmap")
    try:
        settings["strict"] = True
        return registered(ws, graph)(*inputs)
    except ob.DataDependentError:
        settings["strict"] = False
        return registered(ws, graph)(*inputs)


@pytest.mark.parametrize(("name", "sample"), SAMPLES.items(), ids=SAMPLES)
def test_vmap_equals_a_loop(device, ws, name, sample):
    if device == "emulated" and name not in ON_THE_EMULATED_GPU:
        pytest.skip("compiling kernels for every operator takes too long")
    dtype = F64 if F64 in sample.dtypes or sample.has_gradient else sample.dtypes[-1]
    examples = [draw(sample.inputs, dtype, name + "'" * k) for k in range(SIZE)]
    arrays = [k for k, x in enumerate(examples[0]) if isinstance(x, np.ndarray)]
    sources = [arrays.index(k) for k in sample.varied] if sample.has_gradient else []
    stacks = [np.stack([example[k] for example in examples]) for k in arrays]
    stacks.append(np.arange(1.0, SIZE + 1))  # Each example's loss has a weight of its own.

    def function(*tensors):
        """A loss, the sample's results, and the loss's gradients."""
        given = dict(zip(arrays, tensors, strict=False))
        result = sample.function(*(given.get(k, x) for k, x in enumerate(examples[0])))
        results = list(result) if isinstance(result, tuple | list) else [result]
        if not sources:
            return tensors[-1], results
        loss = tensors[-1] * sum(ob.sin(y.astype(F64)).sum() for y in results)
        return loss, results, ob.grad(loss, [tensors[k] for k in sources])

    # Tracing takes most of the time, so the function is traced once and its graph is called.
    body = traced(ws, function, [x[0] for x in stacks])
    single = registered(ws, body)
    call = node("outboard.Call", len(body.outputs), body=body)

    def mapped(axes, *tensors):
        outputs = ob.vmap(call, axes)(*tensors)
        return outputs, ob.grad(outputs[0].sum(), [tensors[k] for k in sources]) if sources else []

    everything = range(len(arrays))
    for chosen in {everything, everything[::2], everything[1::2] or everything}:
        axes = [*(0 if k in chosen else None for k in everything), 0]
        inputs = [x[0] if axis is None else x for x, axis in zip(stacks, axes, strict=True)]
        rows = [
            single(*(x if axis is None else x[n] for x, axis in zip(inputs, axes, strict=True)))
            for n in range(SIZE)
        ]
        graph = traced(ws, partial(mapped, axes), inputs)
        if [y.shape for y in rows[0]] != [y.shape for y in rows[1]]:
            with pytest.raises(ob.ShapeError, match="cannot stack the results"):
                run(ws, graph, inputs)
            continue
        expected = list(map(np.stack, zip(*rows, strict=True)))
        inner = expected[len(expected) - len(sources) :]
        expected += [g if k in chosen else g.sum(0) for k, g in zip(sources, inner, strict=True)]
        for got, want in zip(run(ws, graph, inputs), expected, strict=True):
            if is_random(body):  # Each example has other numbers than a call of its own would.
                assert (got.dtype, got.shape) == (want.dtype, want.shape)
            else:
                assert_close(got, want, want.dtype, axes)
