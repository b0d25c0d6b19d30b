"""Branches and loops, from the builder and as saved nets hold them."""

import pytest

import outboard as ob
from outboard.caffe2 import caffe2_pb2, core, utils, workspace
from outboard.caffe2.net_builder import NetBuilder, ops

pytestmark = pytest.mark.usefixtures("caffe2")


def run(net, **blobs):
    for name, value in blobs.items():
        workspace.FeedBlob(name, value)
    workspace.RunNetOnce(net)


def fetch(names):
    return [workspace.FetchBlob(name).item() for name in names.split()]


def count_up_to(limit):
    with ops.Condition():
        ops.LE([ops.Add(["i", ops.Const(1)], "i"), limit])


@pytest.mark.parametrize(("taken", "expected"), [(True, [6, 3, 2, 0]), (False, [10, 5, 0, 2])])
def test_a_branch_not_taken_gives_zeros(taken, expected):
    with NetBuilder() as builder:
        y = ops.Const(0.0, "y")
        with ops.IfNet("taken"):
            ops.Copy(ops.Mul(["x", "a"], "local"), y)
        with ops.Else():
            ops.Mul(["x", "b"], y)
    (net,) = builder.get()
    assert set(net.AddGradientOperators([y])) == {"x", "a", "b", "y"}
    assert net.external_inputs == ["taken", "x", "a", "b"]
    run(net, taken=taken, x=2.0, a=3.0, b=5.0)
    assert fetch("y x_grad a_grad b_grad") == expected
    assert not workspace.HasBlob("local")


@pytest.mark.parametrize(("taken", "expected"), [(True, [3, 0, 1]), (False, [4, 4, 0])])
def test_a_blob_passes_a_branch_that_does_not_assign_it(taken, expected):
    with NetBuilder() as builder:
        y = ops.Sqr("x", "y")
        with ops.IfNet("taken"):
            ops.Copy("a", y)
    (net,) = builder.get()
    net.AddGradientOperators([y])
    run(net, taken=taken, x=2.0, a=3.0)
    assert fetch("y x_grad a_grad") == expected


@pytest.mark.parametrize(("taken", "expected"), [(True, [16, 32]), (False, [2, 1])])
def test_a_blob_that_only_one_branch_makes_need_not_exist(taken, expected):
    first, second, net = core.Net("first"), core.Net("second"), core.Net("plain")
    first.Sqr("x", "h")
    second.Sqr("h", "y")
    net.Copy("x", "y")
    net.If("taken", "h", then_net=first.Proto())
    net.If("taken", "y", then_net=second.Proto())
    net.AddGradientOperators(["y"])
    run(net, taken=taken, x=2.0)
    assert fetch("y x_grad") == expected
    assert workspace.HasBlob("h") == taken


@pytest.mark.parametrize("trips", [0, 1, 4])
def test_a_weight_gets_the_sum_over_the_trips(trips):
    with NetBuilder() as builder:
        ops.Const(0, "i")
        h = ops.Copy("x", "h")
        with ops.WhileNet():
            count_up_to("trips")
            ops.Mul([h, "w"], h)
        loss = ops.Add([h, h], "loss")
    (net,) = builder.get()
    net.AddGradientOperators([loss])
    run(net, trips=trips, x=3.0, w=2.0)
    assert fetch("i h") == [trips + 1, 3 * 2**trips]
    assert fetch("x_grad w_grad") == [2 * 2**trips, 3 * trips * 2**trips]


def test_a_path_may_take_several_trips():
    with NetBuilder(initial_scope=["a", "b", "c"]) as builder:
        ops.Const(0, "i")
        with ops.WhileNet():
            count_up_to("trips")
            ops.Copy("b", "a")
            ops.Sqr("c", "b")
    (net,) = builder.get()
    net.AddGradientOperators(["a"])
    run(net, trips=2, a=1.0, b=2.0, c=3.0)
    assert fetch("a b_grad c_grad") == [9, 0, 6]


def test_a_body_shares_what_its_condition_reads():
    with NetBuilder() as builder, ops.WhileNet():
        with ops.Condition():
            ops.Not("done")
        ops.Const(True, "done")
    run(builder.get()[0], done=False)
    assert fetch("done") == [True]


def test_blocks_nest_within_a_name_scope():
    with core.NameScope("s"), NetBuilder() as builder:
        ops.Const(0, "outer")
        y = ops.Copy("x", "y")
        with ops.WhileNet():
            with ops.Condition():
                ops.LE([ops.Add(["outer", ops.Const(1)], "outer"), ops.Const(3)])
            with ops.IfNet(ops.EQ(["outer", ops.Const(2)])):
                ops.Add([y, "x"], y)
            with ops.Else():
                ops.Const(0, "i")
                with ops.WhileNet():
                    count_up_to("outer")
                    ops.Mul([y, "x"], y)
    (net,) = builder.get()
    net.AddGradientOperators([y])
    run(net, **{"s/x": 2.0})
    assert fetch("s/y s/x_grad") == [2**5 + 2**4, 5 * 2**4 + 4 * 2**3]


SAVED = """
    op { type: "CreateScope" output: "scope" }
    op { type: "Do" input: ["x", "w", "scope"] output: ["x", "y", "scope"]
         arg { name: "inner_blobs" strings: ["result", "a", "b"] }
         arg { name: "outer_blobs_idx" ints: [%d, 0, 1] }
         arg { name: "net" n { op { type: "Mul" input: ["a", "b"] output: "w" }
                               op { type: "Sqr" input: "w" output: "result" }
                               op { type: "Negative" input: "a" output: "a" } } } }
"""


def test_a_do_binds_some_names_and_hides_the_rest():
    net = core.Net(utils.TryReadProtoWithClass(caffe2_pb2.NetDef, SAVED % 3))
    net.AddGradientOperators(["y"])
    run(net, x=2.0, w=3.0)
    assert fetch("y x w x_grad w_grad") == [36, -2, 3, 36, 24]


@pytest.mark.parametrize("position", [-1, 4])
def test_a_do_with_a_bad_binding_is_refused(position):
    with pytest.raises(ob.GraphError, match="Do at operator 1: outer_blobs_idx"):
        workspace.RunNetOnce(SAVED % position)


def test_an_endless_loop_ends_at_its_deadline_and_changes_nothing(server):
    with NetBuilder(initial_scope=["x"]) as builder, ops.WhileNet():
        with ops.Condition():
            ops.EQ(["x", "x"])
        ops.Sin("x", "x")
    with ob.connect(server.address, server.token, timeout=2) as hasty, workspace.ClientGuard(hasty):
        with pytest.raises(ob.DeadlineError):
            run(builder.get()[0], x=1.0)
        assert fetch("x") == [1]


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (ops.Else, "straight after an ops.IfNet"),
        (ops.WhileNet, "needs an ops.Condition"),
        (ops.Condition, "belongs in an ops.WhileNet"),
    ],
)
def test_a_misplaced_block_is_refused(block, message):
    with pytest.raises(ob.GraphError, match=message), NetBuilder(), block():
        ops.Const(True)


def test_ops_needs_a_builder():
    with pytest.raises(ob.GraphError, match="inside `with NetBuilder"):
        ops.Const(1)
