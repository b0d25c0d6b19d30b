"""Fusion, layout and memory planning, none of which needs a GPU."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import outboard as ob
from outboard_kernels.cuda import arena, planner
from outboard_kernels.cuda.plan import Gemm, Launch, Pointer, Region, aligned
from support.engine import Engine, blob
from support.graphs import block, op


def plan_of(body, *shapes, blobs="", tf32=False):
    engine = Engine()
    engine.feed_together({name: np.ones(shapes[0], np.float32) for name in blobs})
    engine.run(body, *(np.ones(shape, np.float32) for shape in shapes), tf32=tf32)
    return planner.plan(engine.programs[-1])


def test_an_elementwise_chain_with_its_broadcasts_and_views_is_one_kernel():
    plan = plan_of(lambda x, b: ob.tanh(x.T * 2 + b) * ob.exp(x.T) - b[::-1], (5, 9), (5,))
    assert len(plan.commands) == 1


def test_a_reduction_computes_its_operand_on_the_fly():
    plan = plan_of(lambda x, y: ((x - y) ** 2).sum(1), (9, 50), (50,))
    assert len(plan.commands) == 1


@pytest.mark.parametrize(
    "function", [ob.softmax, ob.log_softmax, ob.layer_norm, lambda x: ob.renorm(x, 2, 0, 1.0)]
)
def test_work_on_rows_is_one_kernel_that_writes_straight_to_its_blob(function):
    def step(x):
        blob("y", function(x + 1))
        return ()

    plan = plan_of(step, (9, 52))
    assert len(plan.commands) == 1
    assert plan.layout.nbytes == aligned(9 * 52 * 4)


def test_an_optimizers_update_is_one_kernel_in_place():
    def adam(g):
        m, v = blob("m", 0.9 * blob("m") + 0.1 * g), blob("v", 0.9 * blob("v") + 0.1 * g * g)
        blob("w", blob("w") - 0.01 * m / (ob.sqrt(v) + 1e-8))
        return ()

    assert len(plan_of(adam, (8, 8), blobs="wmv").commands) == 1


def test_random_words_never_reach_memory():
    plan = plan_of(lambda x: ob.random.dropout(x, 0.5), (64, 64))
    assert plan.layout.nbytes < 3 * 64 * 64 * 4


def test_a_network_is_rearranged_for_tensor_cores_only_once():
    def network(x, w):
        for _ in range(3):
            x = ob.relu(ob.conv(x, w)) + x
        return x.sum()

    plan = plan_of(network, (2, 8, 6, 6), (8, 8, 1, 1), tf32=True)
    assert [label.kind for label in plan.labels] == ["copy", *["cuDNN", "fused"] * 3]
    assert all(command.problem.channels_last for command in plan.commands[1::2])


def test_the_gradient_of_a_transposed_weight_needs_no_copy():
    plan = plan_of(lambda x, w: ob.grad((x @ w.T * x).sum(), w), (4, 6), (6, 6))
    assert isinstance(plan.commands[-1].problem, Gemm)


def test_a_transpose_is_folded_into_the_matrix_product():
    ((_, gemm),) = plan_of(lambda a, b: a.mT @ b.mT, (3, 4, 5), (3, 6, 4)).commands
    assert (gemm.a.transposed, gemm.b.transposed, gemm.tf32) == (True, True, False)


def test_a_new_sequence_length_needs_no_new_kernel():
    def attention(x):
        y = ob.layer_norm(ob.softmax(x @ x.mT) @ x).mean()
        return ob.grad(y, x)

    sources = [
        {
            command.source
            for command in plan_of(attention, (2, length, 16)).commands
            if isinstance(command, Launch)
        }
        for length in (40, 57)
    ]
    assert sources[0] == sources[1]


def test_users_text_stays_out_of_kernels():
    node = op("y", "Gather", "*/evil i")._replace(source="*/evil")
    engine = Engine()
    engine.run(block("*/evil i", [node], "y"), [1.0], [0])
    assert not any(
        "evil" in command.source for command in planner.plan(engine.programs[-1]).commands
    )


def test_a_long_chain_reuses_its_memory():
    def chain(x):
        for _ in range(50):
            x = ob.tanh(x @ x)
        return x

    assert plan_of(chain, (64, 64)).layout.nbytes == 2 * 64 * 64 * 4


def shared_weight(x):
    h = x[:8]
    for _ in range(40):
        h = ob.tanh(h @ x)
    return ob.grad(h.sum(), x)


def many_slices(x):
    return ob.grad(sum((x[t] * x[t]).sum() for t in range(40)), x)


def many_branches(x):
    return [ob.relu(x - k) @ x[:, :4] for k in range(40)]


@pytest.mark.parametrize("body", [shared_weight, many_slices, many_branches])
def test_fusing_keeps_only_a_few_more_temporaries_alive(body):
    assert plan_of(body, (1024, 1024)).layout.nbytes < 9 * 1024 * 1024 * 4


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(1, 3000), st.integers(0, 9), st.integers(0, 9)), max_size=25))
def test_regions_that_live_together_never_overlap(regions):
    commands = [
        Launch(
            "", 1, tuple(Pointer(Region("scratch", n)) for n, r in enumerate(regions) if t in r[1:])
        )
        for t in range(10)
    ]
    offsets, total, _ = arena.lay_out(arena.lifetimes(commands, [], []), *(r[0] for r in regions))
    placed = [(o, o + size, min(t), max(t)) for o, (size, *t) in zip(offsets, regions, strict=True)]
    assert all(start % 256 == 0 and end <= total for start, end, *_ in placed)
    for a, b in itertools.combinations(placed, 2):
        assert a[1] <= b[0] or b[1] <= a[0] or a[3] < b[2] or b[3] < a[2]


@pytest.mark.parametrize(("length", "index"), [(2**29, "i32"), (2**31 + 1, "i64")])
def test_large_tensors_are_indexed_in_64_bits(length, index):
    engine = Engine()
    engine.run(lambda x: -x, np.ones(3, np.int8))
    instructions = [
        i._replace(spec=i.spec._replace(shape=(length,))) for i in engine.programs[0].instructions
    ]
    (launch,) = planner.plan(engine.programs[0]._replace(instructions=tuple(instructions))).commands
    assert f"using Index = {index};" in launch.source
