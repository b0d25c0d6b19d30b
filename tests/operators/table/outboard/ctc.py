import itertools

import numpy as np
from scipy.special import logsumexp

import outboard as ob
from support.table import Refusal, Sample, T, node, operator

LABELS = np.int64([[1, 2], [2, 2], [1, -7], [-7, -7]])
INPUT_LENGTHS, LABEL_LENGTHS = np.int64([4, 3, 2, 4]), np.int64([2, 2, 1, 0])


def over_all_paths(logs, labels, input_lengths, label_lengths):
    def loss(example, steps, count):
        paths = itertools.product(range(3), repeat=steps)
        spelled = ((path, [c for c, _ in itertools.groupby(path) if c]) for path in paths)
        fitting = [path for path, text in spelled if text == list(labels[example, :count])]
        return -logsumexp([logs[range(steps), example, path].sum() for path in fitting])

    return np.array(list(map(loss, range(4), input_lengths, label_lengths)), logs.dtype)


ctc, LOGS = node("outboard.CTCLoss"), T(4, 4, 3)
operator(
    "outboard.CTCLoss",
    Sample(ctc, over_all_paths, LOGS, LABELS, INPUT_LENGTHS, LABEL_LENGTHS),
    Refusal(ob.InvalidArgumentError, "label", ctc, LOGS, LABELS + 2, INPUT_LENGTHS, LABEL_LENGTHS),
    Refusal(ob.InvalidArgumentError, "length", ctc, LOGS, LABELS, INPUT_LENGTHS + 1, LABEL_LENGTHS),
)
