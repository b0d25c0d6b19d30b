"""A small run of tests/soak/mutations.py, and the kinds of fault that larger ones look for."""

import time

import numpy as np
import pytest

import outboard as ob
from outboard_kernels.dtypes import INT32
from outboard_protocol import graph
from outboard_server.compiler import primitives as p
from soak import mutations
from support.graphs import block, constant, op, registered


def zeros(name, *shape):
    """Nodes that make a tensor of any size from a few bytes."""
    return [constant("shape", shape), op(name, "ConstantOfShape", "shape")]


def test_mutated_graphs_get_results_or_typed_errors():
    tally = mutations.soak(cases=150, request_share=0)
    assert tally.faults == []
    assert {"result", "GraphError", "ShapeError"} <= set(tally.outcomes)


def test_mutated_requests_get_results_or_typed_errors():
    tally = mutations.soak(cases=100, request_share=1)
    assert tally.faults == []
    assert {"result", "InvalidArgumentError"} <= set(tally.outcomes)


def test_an_operator_that_unrolls_stops_at_the_deadline(ws):
    run = registered(ws, block("", [*zeros("x", 0, 4096, 4096), op("y", "Det", "x")], "y"), 0.05)
    start = time.monotonic()
    with pytest.raises(ob.DeadlineError, match="Det"):
        run()
    assert time.monotonic() - start < 2


def test_unrolling_is_bounded(ws):
    def scan(rows, is_unrolled=True):
        # A body that changes the shape of a name around it has to be unrolled.
        body = block("row", [op("x", "Identity", "row")] if is_unrolled else [], "row")
        return block("", [*zeros("x", rows, 0), op("y", "Scan", "x", body=body, **one)], "y")

    one = {"num_scan_inputs": 1}
    with pytest.raises(ob.LimitError, match="at most 4,096 rows"):
        registered(ws, block("", [*zeros("x", 10**6, 10**6), op("y", "Det", "x")], "y"))()
    with pytest.raises(ob.LimitError, match="at most 1,000,000 steps"):
        registered(ws, scan(2**40))()
    with pytest.raises(ob.DataDependentError, match="after 20,000 steps"):
        ws._remote.describe(graph.encode(scan(20_000)), [])
    assert ws._remote.describe(graph.encode(scan(20_000, False)), [])[0].shape == (20_000, 0)


def test_an_empty_product_takes_no_time_however_large_its_batch(ws):
    a, b = np.zeros((2**50, 0, 2), np.float32), np.zeros((1, 2, 0), np.float32)
    (y,) = registered(ws, block("a b", [op("y", "MatMul", "a b")], "y"))(a, b)
    assert y.shape == (2**50, 0, 0)


def test_a_constant_that_does_not_fit_its_dtype_is_a_typed_error():
    with pytest.raises(ob.LimitError, match="out of bounds for int32"):
        p.constant([2**32], INT32)
