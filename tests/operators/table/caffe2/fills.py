from functools import partial

import numpy as np

import outboard as ob
from support import philox
from support.philox import SEED
from support.table import F32, F64, I32, I64, Given, Refusal, Sample, T, node, operator

Once = partial(Sample, dtypes=[F32], gradient=False)

constant = partial(node, "caffe2.ConstantFill")
operator(
    "caffe2.ConstantFill",
    Once(constant(shape=[2, 3], value=1.5), lambda: np.full((2, 3), 1.5)),
    Once(constant(extra_shape=[2], value=4), lambda _: np.full((3, 2), 4, I64), T(3)),
    Once(
        constant(input_as_shape=1, dtype=2),
        lambda shape, value: np.full(shape, value),
        np.array([2, 0]),
        np.array([5], I32),
    ),
    Refusal(ob.GraphError, "not both", constant(shape=[2]), T(3)),
    Refusal(ob.GraphError, "need an input", constant(extra_shape=[2])),
    Refusal(ob.DtypeError, "STRING is not supported", constant(dtype=4)),
    Refusal(ob.ShapeError, "negative", constant(shape=[-1])),
)

for kind, dtype in {"": F32, "Bool": bool, "Double": F64, "Int": I32, "Int64": I64}.items():
    name, values = f"caffe2.GivenTensor{kind}Fill", np.array([3, 0, -1, 2]).astype(dtype)
    operator(
        name,
        Sample(
            node(name, shape=[2, 2], values=values),
            partial(values.reshape, 2, 2),
            dtypes=[F64 if dtype is F64 else F32],
        ),
        Refusal(ob.ShapeError, r"4 values for the shape \[3\]", node(name, values=values), T(3)),
    )

RANGE = node("caffe2.Range")
operator(
    "caffe2.Range",
    Sample(RANGE, lambda _: np.arange(4, dtype=I32), np.array(4, I32)),
    Sample(RANGE, np.arange, Given(2), Given(-1.25), Given(-0.5), gradient=False),
    Sample(
        RANGE,
        lambda *_: np.float32([0, 0.1, 0.2]),
        *map(Given, (0, 0.3, 0.1)),
        gradient=False,
        dtypes=[np.dtype(np.float32)],
    ),
    Refusal(ob.InvalidArgumentError, "steps of 0", RANGE, Given(0), Given(1), Given(0)),
)

uniform = partial(node, "caffe2.UniformFill", seed=SEED)
operator(
    "caffe2.UniformFill",
    Once(uniform(shape=[2, 3], min=-1.0, max=3.0), lambda: 4 * philox.uniform(2, 3) - 1),
    Once(uniform(), lambda *_: 2 + philox.uniform(5), T(5), Given(2), Given(3)),
    Once(uniform(), lambda *_: np.zeros((0, 2)), T(5, 2), Given(3), Given(2)),
    Refusal(ob.InvalidArgumentError, "high - low", uniform(shape=[2], min=2.0)),
    Refusal(ob.GraphError, "both as inputs", uniform(min=0.0), T(2), T(), T()),
)

whole = partial(node, "caffe2.UniformIntFill", seed=SEED, shape=[20])
operator(
    "caffe2.UniformIntFill",
    Once(whole(min=-2, max=2), lambda: (philox.words(20) % 5).astype(I32) - 2),
    Refusal(ob.InvalidArgumentError, "no integer", whole(min=2)),
    Refusal(ob.InvalidArgumentError, "int32 cannot hold", whole(max=2**31)),
)

gaussian = partial(node, "caffe2.GaussianFill", seed=SEED, shape=[2, 3])
operator(
    "caffe2.GaussianFill",
    Once(gaussian(mean=1.0, std=2.0), lambda: 1 + 2 * philox.normal(2, 3)),
    Refusal(ob.InvalidArgumentError, "std must be 0 or more", gaussian(std=-1.0)),
)
operator(
    "caffe2.XavierFill",
    Once(
        node("caffe2.XavierFill", seed=SEED, shape=[2, 3, 4]),
        lambda: (2 * philox.uniform(2, 3, 4) - 1) * np.sqrt(3 / 12),
    ),
)
operator(
    "caffe2.MSRAFill",
    Once(
        node("caffe2.MSRAFill", seed=SEED, shape=[2, 3, 4]),
        lambda: philox.normal(2, 3, 4) * np.sqrt(2 / 8),
    ),
    Refusal(ob.ShapeError, "rank 2 or more", node("caffe2.MSRAFill", shape=[3])),
)

dropout = partial(node, "caffe2.Dropout", 2, seed=SEED)
operator(
    "caffe2.Dropout",
    Once(dropout(ratio=0.25), partial(philox.dropout, rate=0.25), T(4, 5)),
    Sample(dropout(is_test=1), lambda x: (x, np.ones(3, bool)), T(3)),
    Refusal(ob.InvalidArgumentError, r"in \[0, 1\]", dropout(ratio=1.5), T(3)),
)
