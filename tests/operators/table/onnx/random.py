from functools import partial

import numpy as np
import scipy.special

import outboard as ob
from support import philox
from support.philox import SEED
from support.table import F32, F64, I32, Given, Refusal, Sample, T, node, operator

Once = partial(Sample, dtypes=[F32], gradient=False)
seeded = partial(node, seed=SEED)

operator(
    "onnx.RandomUniform",
    Once(seeded("RandomUniform", shape=[2, 3], high=4.0), lambda: 4 * philox.uniform(2, 3)),
    Refusal(ob.DtypeError, "must be a float", node("RandomUniform", shape=[2], dtype=I32)),
)
operator(
    "onnx.RandomUniformLike",
    Once(seeded("RandomUniformLike"), lambda _: philox.uniform(5, digits=53), T(5), dtypes=[F64]),
)
operator(
    "onnx.RandomNormal",
    Once(seeded("RandomNormal", shape=[5], mean=1.0, scale=3.0), lambda: 1 + 3 * philox.normal(5)),
)
operator(
    "onnx.RandomNormalLike",
    Once(seeded("RandomNormalLike", dtype=F32), lambda _: philox.normal(2, 3), T(2, 3, dtype=I32)),
    Refusal(ob.DtypeError, "must be a float", node("RandomNormalLike"), T(2, dtype=I32)),
)
operator(
    "onnx.Bernoulli",
    Once(
        seeded("Bernoulli"),
        lambda p: 1.0 * (philox.uniform(20, digits=53) <= p),
        T(20, low=0, high=1),
    ),
    Refusal(ob.InvalidArgumentError, r"in \[0, 1\], not 2", node("Bernoulli"), Given([0, 2])),
)


def multinomial(logits):
    sums = scipy.special.softmax(logits, 1).cumsum(1)
    return np.array(list(map(np.searchsorted, sums, philox.uniform(len(sums), 30, digits=53))), I32)


MULTINOMIAL = seeded("Multinomial", sample_size=30)
operator(
    "onnx.Multinomial",
    Once(MULTINOMIAL, multinomial, T(3, 6)),
    Once(MULTINOMIAL, multinomial, Given([[-np.inf, 900, -np.inf, 901, -np.inf]])),
    Once(MULTINOMIAL, multinomial, T(2, 1)),
    Refusal(ob.InvalidArgumentError, "largest logit", MULTINOMIAL, Given([[0, np.nan]])),
    Refusal(ob.ShapeError, "no classes", MULTINOMIAL, T(2, 0)),
)


def all_kept(x, *_):
    return x, np.ones(x.shape, bool)


DROPOUT = seeded("Dropout", 2)
operator(
    "onnx.Dropout",
    Sample(DROPOUT, all_kept, T(3)),
    Once(DROPOUT, all_kept, T(9), Given(0.25), np.array(False)),
    Once(DROPOUT, lambda x, rate, _: philox.dropout(x, rate), T(9), Given(0.25), np.array(True)),
    Refusal(ob.ShapeError, "one element", DROPOUT, T(3), T(3), np.array(True)),
)
operator("onnx.Dropout@11", Sample(node("Dropout@11", 2, ratio=0.25), all_kept, T(3)))
operator("onnx.Dropout@9", Sample(node("Dropout@9", 2), lambda x: (x, np.ones(3)), T(3)))
