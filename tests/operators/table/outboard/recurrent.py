import numpy as np
from scipy.special import expit

import outboard as ob
from support.table import Refusal, Sample, T, node, operator


def spelled_out(projection, x, w, r):
    hidden, memory, outputs = np.zeros((2, 2), x.dtype), np.zeros((2, 3), x.dtype), []
    for step in x:
        admit, show, retain, candidate = np.split(step @ w[0].T + hidden @ r[0].T, 4, axis=1)
        memory = expit(retain) * memory + expit(admit) * np.tanh(candidate)
        hidden = (expit(show) * np.tanh(memory)) @ projection[0].T
        outputs.append(hidden)
    return np.stack(outputs)[:, None], hidden[None], memory[None]


projected = node("outboard.ProjectedLSTM", 3)
LAYER = T(3, 2, 4), T(1, 12, 4, low=-0.5, high=0.5), T(1, 12, 2, low=-0.5, high=0.5)
operator(
    "outboard.ProjectedLSTM",
    Sample(projected, spelled_out, T(1, 2, 3), *LAYER),
    Refusal(ob.ShapeError, "the projection must have", projected, T(1, 3, 3), *LAYER),
)
