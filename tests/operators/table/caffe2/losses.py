import numpy as np
from scipy.special import expit, log_expit, log_softmax, softmax

import outboard as ob
from support.table import FLOATS, Given, Refusal, Sample, T, node, operator

LABELS = np.int32([2, 0, 1])
ROWS = np.arange(3)
TIED = np.float32([[1, 1, 1], [1, 1, 1], [0, np.nan, 0]])

ACCURACY = node("caffe2.Accuracy")
operator(
    "caffe2.Accuracy",
    Sample(
        node("caffe2.Accuracy", top_k=2),
        lambda x, y: np.float32((np.argsort(-x)[:, :2] == y[:, None]).any(1).mean()),
        T(9, 3),
        np.tile(LABELS, 3),
        gradient=False,
    ),
    Sample(ACCURACY, lambda *_: np.float32(1 / 3), TIED, LABELS),
    Refusal(ob.IndexOutOfRangeError, "label 2 is out of range", ACCURACY, T(3, 2), LABELS),
    Refusal(ob.ShapeError, "a label for each of 2 examples", ACCURACY, T(2, 3), LABELS),
    Refusal(ob.InvalidArgumentError, "top_k", node("caffe2.Accuracy", top_k=0), T(3, 3), LABELS),
)
operator(
    "caffe2.AveragedLoss",
    Sample(node("caffe2.AveragedLoss"), np.mean, T(2, 3)),
    Sample(node("caffe2.AveragedLoss"), np.sum, T(0, 3), gradient=False),
)

ENTROPY = node("caffe2.CrossEntropy")
operator(
    "caffe2.CrossEntropy",
    Sample(ENTROPY, lambda x, y: -(y * np.log(x)).sum(1), T(2, 3, low=0.1), T(2, 3, low=0)),
    Sample(ENTROPY, lambda *_: -np.log([1e-10]), Given([0, 1]), Given([0.5, 0.5]), gradient=False),
    Refusal(ob.ShapeError, "a label for each probability", ENTROPY, T(2, 3), T(2)),
)

LABEL_ENTROPY = node("caffe2.LabelCrossEntropy")
operator(
    "caffe2.LabelCrossEntropy",
    Sample(LABEL_ENTROPY, lambda x, _: -np.log(x[ROWS, LABELS]), T(3, 4, low=0.1), LABELS[:, None]),
    Sample(LABEL_ENTROPY, lambda *_: -np.log([1e-20]), Given([1, 0]), LABELS[2:], gradient=False),
    Refusal(ob.IndexOutOfRangeError, "label -2", LABEL_ENTROPY, T(3, 4), -LABELS * [1, 0, 0]),
    Refusal(ob.DtypeError, "an integer label", LABEL_ENTROPY, T(3, 4), T(3)),
)
operator(
    "caffe2.MakeTwoClass",
    Sample(node("caffe2.MakeTwoClass"), lambda x: np.stack([1 - x, x], -1), T(2, 3)),
)

RANKING = node("caffe2.MarginRankingCriterion", margin=0.5)
operator(
    "caffe2.MarginRankingCriterion",
    Sample(
        RANKING,
        lambda a, b, y: np.maximum(0, 0.5 - y * (a - b)),
        *(T(6), T(6), np.int32([1, -1] * 3)),
    ),
    Refusal(ob.ShapeError, "equal sizes", RANKING, T(3), T(2), LABELS),
)


def binary_entropy(x, t):
    return -t * log_expit(x) - (1 - t) * log_expit(-x)


SIGMOID = "caffe2.SigmoidCrossEntropyWithLogits"
TARGETS = T(2, 3, low=0, high=1)
operator(
    SIGMOID,
    Sample(node(SIGMOID), lambda x, t: binary_entropy(x, t).mean(1), T(2, 3), TARGETS),
    Sample(node(SIGMOID), binary_entropy, Given(-200), Given(1), dtypes=FLOATS, gradient=False),
    Sample(
        node(SIGMOID, log_D_trick=1),
        lambda x, t: ((1 - 2 * t) * np.log(expit(x))).mean(1),
        *(T(2, 3), TARGETS),
    ),
    Sample(
        node(SIGMOID, unjoined_lr_loss=1),
        lambda x, t: ((1 - t) * np.logaddexp(0, x) - t * x).mean(1),
        *(T(2, 3), TARGETS),
    ),
    Refusal(ob.ShapeError, "equal shapes", node(SIGMOID), T(2, 3), T(3)),
    Refusal(
        ob.InvalidArgumentError, "both", node(SIGMOID, log_D_trick=1, unjoined_lr_loss=1), T(), T()
    ),
)
operator(
    "caffe2.WeightedSigmoidCrossEntropyWithLogits",
    Sample(
        node("caffe2.WeightedSigmoidCrossEntropyWithLogits"),
        lambda x, t, w: (w * binary_entropy(x, t)).mean(1),
        *(T(2, 3), TARGETS, T(2, 3)),
    ),
)


def with_loss(**arguments):
    return node("caffe2.SoftmaxWithLoss", 2, **arguments)


def losses(x):
    return -log_softmax(x, 1)[ROWS, LABELS]


SHARES = np.float32([[[0.25, 0.75], [1, 0]]])
operator(
    "caffe2.SoftmaxWithLoss",
    Sample(
        with_loss(scale=2.0),
        lambda x, _, w: (softmax(x, 1), 2 * np.average(losses(x), weights=w)),
        *(T(3, 4), LABELS, T(3, low=0.1)),
    ),
    Sample(
        with_loss(average_by_batch_size=1),
        lambda x, _, w: (softmax(x, 1), np.mean(w * losses(x))),
        *(T(3, 4), LABELS, T(3, low=0.1)),
    ),
    Sample(with_loss(), lambda x, *_: (softmax(x, 1), 0.0), T(3, 4), LABELS, np.zeros(3, "f")),
    Sample(
        with_loss(axis=2, label_prob=1),
        lambda x, y: (softmax(x, 2), -(y * log_softmax(x, 2)).sum(2).mean()),
        *(T(1, 2, 2), SHARES),
    ),
    Refusal(ob.InvalidArgumentError, "sum to 1", with_loss(label_prob=1), T(1, 2, 2), SHARES),
    Refusal(ob.ShapeError, "a label for each score", with_loss(label_prob=1), T(3, 4), LABELS),
    Refusal(ob.ShapeError, "a weight for each of 3", with_loss(), T(3, 4), LABELS, T(4)),
    Refusal(ob.InvalidArgumentError, "scale", with_loss(scale=-1.0), T(3, 4), LABELS),
)
