from functools import partial

import numpy as np
import scipy.special

import outboard as ob
from support.table import Refusal, Sample, T, node, operator

loss = partial(node, "NegativeLogLikelihoodLoss")
LABELS = np.int64([2, 0, -1, 2])


def weighted_mean(x, labels, weights):
    (rows,) = np.nonzero(labels != -1)
    return -np.average(x[rows, labels[rows]], weights=weights[labels[rows]])


operator(
    "onnx.NegativeLogLikelihoodLoss",
    Sample(loss(ignore_index=-1), weighted_mean, T(4, 3), LABELS, T(3, low=0.5)),
    Sample(
        loss(reduction="none"),
        lambda x, labels: -np.take_along_axis(x, labels[:, None], 1)[:, 0],
        *(T(2, 3, 2), np.int32([[0, 2], [1, 1]])),
    ),
    Refusal(ob.IndexOutOfRangeError, "label -1 is out of range", loss(), T(4, 3), LABELS),
    Refusal(ob.ShapeError, "one label for each row", loss(), T(3, 3), LABELS),
)
operator(
    "onnx.SoftmaxCrossEntropyLoss",
    Sample(
        node("SoftmaxCrossEntropyLoss", ignore_index=-1),
        lambda x, *others: weighted_mean(scipy.special.log_softmax(x, 1), *others),
        *(T(4, 3), LABELS, T(3, low=0.5)),
    ),
    Refusal(ob.ShapeError, "one label for each row", node("SoftmaxCrossEntropyLoss"), T(3), LABELS),
)
