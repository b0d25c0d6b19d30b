from functools import partial

import numpy as np

import outboard as ob
from support.graphs import block, op
from support.table import Refusal, Sample, T, node, operator

BODY = block(
    "product row", [op("next", "Mul", "product row"), op("copy", "Identity", "next")], "next copy"
)


def products(name="Scan", **attributes):
    return node(name, 2, body=BODY, **{"num_scan_inputs": 1, **attributes})


def from_the_last_column(first, x):
    return first * x.prod(1), first[:, None] * np.cumprod(x[:, ::-1], 1)[:, ::-1]


operator(
    "onnx.Scan",
    Sample(products(), lambda a, x: (a * x.prod(0), a * np.cumprod(x, 0)), T(2), T(5, 2)),
    Sample(
        products(
            scan_input_axes=[-1],
            scan_input_directions=[1],
            scan_output_axes=[1],
            scan_output_directions=[1],
        ),
        from_the_last_column,
        *(T(2), T(2, 3)),
    ),
    Sample(products(), lambda a, x: (a, x), T(2), T(0, 2), gradient=False),
    Refusal(ob.ShapeError, "equal extent", products(num_scan_inputs=2), T(2), T(3)),
    Refusal(ob.GraphError, "from 1 to 2, not 3", products(num_scan_inputs=3), T(2), T(2)),
    Refusal(ob.GraphError, "each of 1 input", products(scan_input_axes=[0, 0]), T(), T(2)),
)


def within_lengths(lengths, first, x):
    inside = np.arange(3) < lengths[:, None]
    running = first[:, None] * np.cumprod(np.where(inside, x, 1), 1)
    return running[:, -1], running * inside


BATCHED = products("Scan@8")
operator(
    "onnx.Scan@8",
    Sample(BATCHED, within_lengths, np.array([3, 2]), T(2), T(2, 3)),
    Sample(partial(BATCHED, None), partial(within_lengths, np.array([3])), T(1), T(1, 3)),
    Refusal(ob.InvalidArgumentError, "length of 4", BATCHED, np.array([4]), T(1), T(1, 3)),
    Refusal(ob.ShapeError, "batch axes", BATCHED, None, T(1), T(2, 3)),
)
