import numpy as np

import outboard as ob
from support.table import Refusal, Sample, T, operator


@ob.custom_gradient
def scaled_exp(x, scale):
    y = ob.exp(x.detach()) * scale.detach()
    return y, lambda g: (g * y, (g * ob.exp(x)).sum(0))


operator(
    "outboard.CustomGradient",
    Sample(scaled_exp, lambda x, scale: np.exp(x) * scale, T(2, 3), T(3)),
    Refusal(
        ob.ShapeError,
        "the gradient of 'scale' is",
        lambda x: ob.grad(scaled_exp(x.requires_grad_(), x).sum(), x),
        T(3),
    ),
)
