from functools import partial

import numpy as np

import outboard as ob
from support.table import I64, Refusal, Sample, T, node, operator

construct, split = node("SequenceConstruct"), node("SplitToSequence")
insert, erase, at = node("SequenceInsert"), node("SequenceErase"), node("SequenceAt")
joined = node("ConcatFromSequence", axis=0)
# A traced function cannot ask for a sequence's spec, so tests/models has the gradients.
Values = partial(Sample, gradient=False)


def piece(position, *split, **attributes):
    inputs = [np.array(value) for value in (position, *split)]
    return lambda x: node("outboard.Piece", **attributes)(x, *inputs)


operator(
    "onnx.SequenceEmpty",
    Values(lambda x: at(insert(node("SequenceEmpty")(), x), 0), lambda x: x, T(2)),
    Refusal(ob.DtypeError, "outputs .* is a sequence", lambda x: node("SequenceEmpty")(), T(2)),
)
operator(
    "onnx.SequenceConstruct",
    Values(lambda a, b: joined(construct(a, b, a)), lambda a, b: np.r_[a, b, a], T(2), T(3)),
    Refusal(ob.DtypeError, "one dtype", lambda *x: at(construct(*x), 0), T(2), T(2, dtype=I64)),
    Refusal(ob.DtypeError, "Neg .* is a sequence", lambda x: node("Neg")(construct(x)), T(2)),
    Refusal(ob.DtypeError, "is a sequence", lambda x: at(construct(construct(x)), 0), T(2)),
)
operator(
    "onnx.SequenceLength",
    Values(lambda x: node("SequenceLength")(split(x)), len, T(3, 2)),
    Values(lambda x: node("SequenceLength")(split(x)), len, T(0, 2)),
    Refusal(ob.DtypeError, r"needs a sequence, and got float32\[2\]", node("SequenceLength"), T(2)),
)
operator(
    "onnx.SequenceAt",
    Values(lambda a, b, i: at(construct(a, b), i), lambda a, b, i: a, T(2), T(3), np.array(-2)),
    Refusal(ob.IndexOutOfRangeError, "2 is out of range for 2", lambda x: at(split(x), 2), T(2)),
)
operator(
    "onnx.SequenceInsert",
    Values(lambda x, y: joined(insert(split(x), y)), np.append, T(3), T(2)),
    Values(lambda x, y: joined(insert(split(x), y, 3)), np.append, T(3), T(2)),
    Values(
        lambda x, y: joined(insert(split(x), y, -1)), lambda x, y: np.insert(x, 2, y), T(3), T(2)
    ),
    Refusal(ob.IndexOutOfRangeError, "4 is out", lambda x: joined(insert(split(x), x, 4)), T(3)),
)
operator(
    "onnx.SequenceErase",
    Values(lambda x: joined(erase(split(x))), lambda x: x[:-1], T(3)),
    Values(lambda x: joined(erase(split(x), 1)), lambda x: x[::2], T(3)),
    Refusal(ob.IndexOutOfRangeError, "for 0 tensors", lambda x: joined(erase(split(x))), T(0)),
)
operator(
    "onnx.SplitToSequence",
    Values(lambda x: at(split(x, 2), -1), lambda x: x[4:], T(5, 2)),
    Values(lambda x: at(split(x, np.array([1, 0, 4])), 2), lambda x: x[1:], T(5)),
    Values(
        lambda x: at(node("SplitToSequence", axis=-1, keepdims=0)(x), 13),
        lambda x: x[:, 13],
        T(2, 21),
    ),
    Refusal(ob.ShapeError, r"into parts of \[0\]", lambda x: at(split(x, 0), 0), T(5)),
    Refusal(
        ob.LimitError, "has more parts", lambda x: at(split(ob.broadcast_to(x, (2**30,))), 0), T(1)
    ),
)
operator(
    "onnx.ConcatFromSequence",
    Values(
        lambda a, b: node("ConcatFromSequence", axis=-1, new_axis=1)(construct(a, b)),
        lambda a, b: np.stack([a, b], -1),
        T(3, 2),
        T(3, 2),
    ),
    Refusal(ob.InvalidArgumentError, "at least one tensor", lambda x: joined(split(x)), T(0)),
)
operator(
    "outboard.Piece",
    Sample(piece(1, axis=1, keepdims=0), lambda x: x[:, 1], T(2, 3)),
    Sample(piece(11, 1, keepdims=0), lambda x: x[11], T(21, 2)),
    Sample(piece(-1, 2), lambda x: x[4:], T(5, 2)),
    Sample(piece(1, [1, 3, 1]), lambda x: x[1:4], T(5)),
    Refusal(ob.ShapeError, r"into parts of \[1, 3\]", piece(0, [1, 3]), T(5)),
    Refusal(ob.IndexOutOfRangeError, "out of range for 3 tensors", piece(3, 2), T(5)),
)
