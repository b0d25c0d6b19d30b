from functools import partial

import numpy as np

import outboard as ob
from support.table import F32, I64, Given, Refusal, Sample, T, node, operator

Update = partial(Sample, gradient=False)
W, SQUARES, RATE, ITERATION = T(5, 2), T(5, 2, low=0.1), Given([0.25]), np.array([6])
INDICES, ROWS = np.array([[3, 0, 3], [3, 4, 0], [3, 3, 2]]), T(3, 3, 2)
NO_INDICES = np.zeros(0, I64)


def row_by_row(update, tables, indices, grad):
    """`update` takes a row of each table and of the gradient, and gives new rows and a step."""
    tables, steps = [table.copy() for table in tables], np.zeros_like(grad)
    for at, row in np.ndenumerate(indices):
        *rows, steps[at] = update(*(table[row] for table in tables), grad[at])
        for table, new in zip(tables, rows, strict=True):
            table[row] = new
    return *tables, steps


operator(
    "caffe2.Iter",
    Sample(node("caffe2.Iter"), lambda i: i + 1, np.array([2**31 - 1])),
    Refusal(ob.InvalidArgumentError, "0 or more", node("caffe2.Iter"), np.array([-1])),
    Refusal(ob.DtypeError, "an integer", node("caffe2.Iter"), T(1)),
)
operator("caffe2.CreateMutex", Sample(node("caffe2.CreateMutex"), lambda: False))
operator(
    "caffe2.AtomicIter",
    Sample(node("caffe2.AtomicIter"), lambda _, i: i + 1, np.array(False), ITERATION),
)


def sgd(g, m, lr, w=0, nesterov=False):
    new = 0.5 * m + lr * g
    step = 1.5 * new - 0.5 * m if nesterov else new
    return step, new, w - step


def sparse_sgd(g, m, lr, w, indices, nesterov=False):
    def update(w, m, g):
        return sgd(g, m, lr, w, nesterov)[::-1]

    return row_by_row(update, [w, m], indices, g)[::-1]


PLAIN = node("caffe2.MomentumSGD", 2, momentum=0.5)
operator(
    "caffe2.MomentumSGD",
    Update(PLAIN, lambda *inputs: sgd(*inputs)[:2], W, W, RATE),
    Refusal(ob.ShapeError, "equal shapes", PLAIN, W, T(2), RATE),
    Refusal(ob.ShapeError, "rate must have one element", PLAIN, W, W, T(2)),
)
operator(
    "caffe2.MomentumSGDUpdate",
    Update(
        node("caffe2.MomentumSGDUpdate", 3, momentum=0.5, nesterov=1),
        partial(sgd, nesterov=True),
        *(W, W, RATE, W),
    ),
)
sparse = partial(node, "caffe2.SparseMomentumSGDUpdate", 3, momentum=0.5)
operator(
    "caffe2.SparseMomentumSGDUpdate",
    Update(sparse(), sparse_sgd, ROWS, W, RATE, W, INDICES),
    Update(sparse(nesterov=1), partial(sparse_sgd, nesterov=True), ROWS, W, RATE, W, INDICES),
    Update(sparse(), sparse_sgd, T(0, 2), W, RATE, W, NO_INDICES),
    Refusal(ob.IndexOutOfRangeError, "index -1", sparse(), ROWS, W, RATE, W, INDICES - 1),
    Refusal(ob.ShapeError, "does not have a row", sparse(), T(3, 3, 3), W, RATE, W, INDICES),
    Refusal(ob.ShapeError, "has no rows", sparse(), T(), T(), RATE, T(), np.array(0)),
)


def adam(w, m, v, g, lr, iteration, rectified=False):
    t = iteration + 1
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
    step = np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (np.sqrt(v) + 1e-5)
    if rectified:
        rho = 1999 - 2 * t * 0.999**t / (1 - 0.999**t)
        gain = np.sqrt((rho - 4) * (rho - 2) * 1999 / (1995 * 1997 * rho))
        step = gain * step if rho >= 5 else m / (1 - 0.9**t)
    return w + lr * step, m, v, step


def sparse_adam(w, m, v, indices, g, lr, iteration, rectified=False):
    update = partial(adam, lr=lr, iteration=iteration, rectified=rectified)
    return row_by_row(update, [w, m, v], indices, g)


operator("caffe2.Adam", Update(node("caffe2.Adam", 4), adam, W, W, SQUARES, W, RATE, ITERATION))
operator(
    "caffe2.SparseAdam",
    *(
        Update(
            node("caffe2.SparseAdam", 4, enableRAdam=rectified),
            partial(sparse_adam, rectified=rectified),
            *(W, W, SQUARES, INDICES, ROWS, RATE, np.array([iteration])),
        )
        for rectified, iteration in [(False, 6), (True, 1), (True, 40)]
    ),
)


def adagrad(w, v, g, lr, decay=1, weight_decay=0):
    g = g + weight_decay * w
    v = decay * v + g**2
    rate = lr / (np.sqrt(v) + 1e-5)
    return w + rate * g, v, rate, rate * g


def sparse_adagrad(w, v, indices, g, lr, weight_decay=0):
    def update(w, v, g):
        return adagrad(w, v, g, lr, weight_decay=weight_decay)[:3]

    return row_by_row(update, [w, v], indices, g)[:2]


operator(
    "caffe2.Adagrad",
    Update(
        node("caffe2.Adagrad", 4, decay=0.5, weight_decay=0.25),
        partial(adagrad, decay=0.5, weight_decay=0.25),
        *(W, SQUARES, W, RATE),
    ),
)
rowwise = partial(node, "caffe2.SparseAdagrad", 2)
DECAYING = rowwise(weight_decay=0.5)
operator(
    "caffe2.SparseAdagrad",
    Update(rowwise(), sparse_adagrad, W, SQUARES, INDICES, ROWS, RATE),
    Update(DECAYING, partial(sparse_adagrad, weight_decay=0.5), W, SQUARES, INDICES, ROWS, RATE),
    Update(DECAYING, sparse_adagrad, W, SQUARES, NO_INDICES, T(0, 2), RATE),
    Refusal(ob.InvalidArgumentError, "must be 1", rowwise(decay=0.5), W, W, INDICES, ROWS, RATE),
    Refusal(ob.LimitError, "occurs 300 times", DECAYING, W, W, np.ones(300, I64), T(300, 2), RATE),
)


def adadelta(w, v, d, g, lr):
    v = 0.95 * v + 0.05 * g**2
    step = g * np.sqrt((d + 1e-5) / (v + 1e-5))
    return w + lr * step, v, 0.95 * d + 0.05 * step**2


def rms_prop(g, v, m, lr):
    v = 0.9 * v + 0.1 * g**2
    m = 0.5 * m + lr * g / np.sqrt(v + 1e-5)
    return m, v, m


operator(
    "caffe2.Adadelta", Update(node("caffe2.Adadelta", 3), adadelta, W, SQUARES, SQUARES, W, RATE)
)
operator(
    "caffe2.RmsProp", Update(node("caffe2.RmsProp", 3, momentum=0.5), rms_prop, W, SQUARES, W, RATE)
)


def schedule(policy, multipliers, **settings):
    """Sample a policy, given the multiplier that it must yield at each of some iterations."""
    rate = node("caffe2.LearningRate", base_lr=-2.0, policy=policy, **settings)
    return Sample(
        lambda iterations: ob.stack([rate(iteration) for iteration in iterations]),
        lambda _: -2.0 * np.array(list(multipliers.values())),
        np.array(list(multipliers)),
        dtypes=[F32],
    )


def bad_schedule(message, policy, **settings):
    rate = node("caffe2.LearningRate", base_lr=1.0, policy=policy, **settings)
    return Refusal(ob.InvalidArgumentError, message, rate, ITERATION)


WARMUP = {
    "start_warmup_multiplier": 0.2,
    "constant_warmup_num_iter": 2,
    "linear_warmup_num_iter": 4,
}
operator(
    "caffe2.LearningRate",
    schedule("fixed", {9: 1}, stepsize=2, run_once=0),
    schedule("step", {2: 1, 3: 0.5, 7: 0.25}, stepsize=3, gamma=0.5),
    schedule("exp", {0: 1, 3: 0.125}, gamma=0.5),
    schedule("inv", {2: 0.25}, gamma=0.5, power=2.0),
    schedule("poly", {6: 0.5, 8: 0}, max_iter=8, power=0.5),
    schedule("alter", {1: 1, 2: 0, 5: 1}, active_period=2, inactive_period=3),
    schedule("alter", {2: 0, 3: 1, 5: 0}, active_period=2, inactive_period=3, active_first=0),
    schedule("gate", {2: 3, 3: 1}, num_iter=3, multiplier_1=3.0),
    schedule(
        "slope", {1: 3, 3: 2, 9: 1}, num_iter_1=2, num_iter_2=4, multiplier_1=3, multiplier_2=1
    ),
    schedule("linearWarmup", {0: 0.2, 2: 0.6, 5: 1}, num_iter=4, start_multiplier=0.2),
    schedule("constantWarmup", {3: 0.5, 4: 1}, num_iter=4),
    schedule("pieceWarmup", {0: 1, 1: 2, 2: 0.5}, n1=1, n2=2, m1=1, m2=2),
    schedule("hill", {1: 0.5, 3: 0.5, 9: 0.3}, num_iter=2, gamma=1, power=1, end_multiplier=0.3),
    schedule("cyclical", {1: 2, 2: 3, 4: 1, 6: 2}, max_lr=6, stepsize=2, decay=0.5),
    schedule("cosine", {0: 0.5, 25: 0.3, 50: 0.495}),
    schedule("cosine", {1: 0.3, 2: 0.25, 5: 0.15, 8: 0.125}, period=2, t_mult=3, lr_shrink=0.5),
    schedule("constantThenLinearWarmup", {1: 0.2, 4: 0.6, 7: 1}, **WARMUP),
    schedule("compositeCosine", {4: 0.6, 6: 0.5, 31: 0.3}, **WARMUP),
    schedule(
        "compositeCyclical", {4: 0.6, 8: 3}, cyclical_max_lr=6, cyclical_step_size=2, **WARMUP
    ),
    schedule(
        "composite",
        {2: 3, 3: 0.125, 4: 1, 50: 1},
        sub_policy_num_iters=[2, 1, 5],
        sub_policy_0_policy="fixed",
        sub_policy_0_lr_scale=3.0,
        sub_policy_1_policy="exp",
        sub_policy_1_gamma=0.5,
        sub_policy_2_policy="fixed",
    ),
    bad_schedule("no attribute 'step_size'; did you mean 'stepsize'", "fixed", step_size=1),
    bad_schedule("'sub_policy_0_gamma' must be float", "fixed", sub_policy_0_gamma="x"),
    bad_schedule("'sub_policy_0_policy' is missing", "composite", sub_policy_num_iters=[1]),
    bad_schedule("no policy 'steps'", "steps"),
    bad_schedule("stepsize above 0", "step", gamma=0.5),
    bad_schedule("sub_policy_num_iters must be", "composite"),
)
