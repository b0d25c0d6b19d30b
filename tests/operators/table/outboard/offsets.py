from functools import partial

import numpy as np

import outboard as ob
from support.table import FLOATS, Refusal, Sample, T, operator


def window(x, start, length, axis):
    return np.take(x, range(start, start + length), axis)


def updated(x, update, start, axis):
    x = x.copy()
    np.moveaxis(x, axis, 0)[start : start + update.shape[axis]] = np.moveaxis(update, axis, 0)
    return x


def sample(ours, theirs, *inputs, dtypes=FLOATS, **settings):
    return Sample(partial(ours, **settings), partial(theirs, **settings), *inputs, dtypes=dtypes)


def offset(number):
    return np.array(number)


def of_four(x, start):
    return ob.dynamic_slice(x, start, 4)


operator(
    "outboard.DynamicSlice",
    sample(ob.dynamic_slice, window, T(6, 3), offset(2), length=4, axis=0),
    sample(ob.dynamic_slice, window, T(2, 5, 3), offset(0), length=1, axis=-2),
    Refusal(ob.IndexOutOfRangeError, "length 4 at the offset 3 is out", of_four, T(6), offset(3)),
    Refusal(ob.IndexOutOfRangeError, "at the offset -1 is out", of_four, T(6), offset(-1)),
    Refusal(ob.IndexOutOfRangeError, "exceeds an axis of size 3", of_four, T(3), offset(0)),
    Refusal(ob.ShapeError, "one element", of_four, T(6), offset([0, 1])),
    Refusal(ob.DtypeError, "integer offset", of_four, T(6), T()),
    Refusal(ob.InvalidArgumentError, "negative", lambda x: ob.dynamic_slice(x, 0, -1), T(6)),
)
operator(
    "outboard.DynamicUpdateSlice",
    sample(ob.dynamic_update_slice, updated, T(6, 3), T(2, 3), offset(4), axis=0),
    sample(ob.dynamic_update_slice, updated, T(2, 5, 3), T(1, 2, 3), offset(1), axis=1),
    Refusal(
        ob.IndexOutOfRangeError, "offset 5 is out", ob.dynamic_update_slice, T(6), T(2), offset(5)
    ),
    Refusal(ob.ShapeError, "as many axes", ob.dynamic_update_slice, T(6, 2), T(2), offset(0)),
)
