import numpy as np

import outboard as ob
from support import ort
from support.table import F32, Refusal, Sample, T, node, operator

LENGTHS = np.int32([3, 1])


def layer(gates, directions=1, steps=3):
    """X, W, R and B, for a batch of 2, 4 features and 3 hidden units."""
    shapes = (3 * gates, 4), (3 * gates, 3), (6 * gates,)
    return T(steps, 2, 4), *(T(directions, *shape, low=-0.5, high=0.5) for shape in shapes)


def agreement(name, *inputs, outputs=2, gradient=True, **attributes):
    return ort.agreement(
        name, *inputs, outputs=outputs, gradient=gradient, hidden_size=3, **attributes
    )


def activated(*names, **settings):
    return agreement(
        "RNN",
        *layer(1, 2),
        direction="bidirectional",
        activations=names,
        gradient=False,
        **settings,
    )


def refusal(error, message, *inputs, **attributes):
    return Refusal(error, message, node("RNN", **attributes), *inputs)


def with_nan_padding(x, w, r):
    padded = ob.where(np.arange(3)[:, None, None] < LENGTHS[:, None], x, np.nan)
    return node("RNN", 2)(padded, w, r, None, LENGTHS)


operator(
    "onnx.RNN",
    agreement("RNN", *layer(1), LENGTHS, T(1, 2, 3), direction="reverse", clip=0.7),
    agreement("RNN", *layer(1, steps=520), np.int32([300, 520]), gradient=False),
    Sample(
        lambda *inputs: ob.zeros(node("RNN")(*inputs).shape),
        lambda *_: np.zeros((300, 1, 2, 3), F32),
        *layer(1, steps=300),
        gradient=False,
    ),
    Sample(
        with_nan_padding,
        lambda *inputs: ort.reference("RNN", 2, hidden_size=3)(*inputs, None, LENGTHS),
        *layer(1)[:3],
        dtypes=(F32,),
    ),
    Sample(
        node("RNN", 2),
        lambda *inputs: (np.zeros((0, 1, 2, 3)), inputs[-1]),
        *(*layer(1, steps=0), None, T(1, 2, 3)),
    ),
    activated("Softsign", "Softplus"),
    activated("Affine", "ScaledTanh", activation_alpha=[0.5, 2.0], activation_beta=[0.25, 0.75]),
    activated("Elu", "ThresholdedRelu", activation_alpha=[0.5, 0.25]),
    refusal(ob.ShapeError, "R must have the shape", *layer(1), direction="bidirectional"),
    refusal(ob.ShapeError, "W must have the shape", T(3, 2, 5), *layer(1)[1:]),
    refusal(ob.ShapeError, "the initial state", *layer(1), None, T(2, 3)),
    refusal(ob.InvalidArgumentError, r"length of 4 is not in \[0, 3\]", *layer(1), LENGTHS + 1),
    refusal(ob.InvalidArgumentError, "no activation 'Gelu'", *layer(1), activations=["Gelu"]),
    refusal(ob.InvalidArgumentError, "for each direction", *layer(1), activations=["Relu"] * 3),
    refusal(ob.InvalidArgumentError, "clip must be positive", *layer(1), clip=0.0),
)
operator(
    "onnx.GRU",
    agreement("GRU", *layer(3, 2), LENGTHS, T(2, 2, 3), direction="bidirectional"),
    agreement("GRU", *layer(3), linear_before_reset=1, clip=0.7),
    agreement("GRU", *layer(3)[:3], activations=["HardSigmoid", "LeakyRelu"], gradient=False),
)


def batch_first(x, w, r, b, lengths, h):
    lstm = ort.reference("LSTM", 3, hidden_size=3, input_forget=1)
    y, h, c = lstm(x.swapaxes(0, 1), w, r, b, lengths, h.swapaxes(0, 1))
    return y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)


operator(
    "onnx.LSTM",
    agreement(
        "LSTM",
        *(*layer(4, 2), LENGTHS, T(2, 2, 3), T(2, 2, 3), T(2, 9)),
        outputs=3,
        direction="bidirectional",
        clip=0.9,
    ),
    Sample(
        node("LSTM", 3, layout=1, input_forget=1),
        batch_first,
        *(T(2, 3, 4), *layer(4)[1:], None, T(2, 1, 3)),
        dtypes=(F32,),
    ),
    Refusal(ob.ShapeError, "P must have", node("LSTM"), *layer(4), None, None, None, T(1, 3)),
)
