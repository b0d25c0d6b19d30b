"""Errors that are found late, lost connections, interruptions, threads and forks."""

import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import outboard as ob
from outboard._src.transport import outcomes
from outboard._src.transport.remote_graph import RemoteGraph
from outboard.torch._lazy import record, sending
from support import servers
from support.torch_loops import assert_same_weights, batch, classifier, train

PRELUDE = """
import os, random, signal, sys, torch
import outboard as ob, outboard.torch
from support.torch_loops import *
"""


def run_script(code, environment):
    return servers.run_python(PRELUDE + code, env=environment, cwd=servers.TESTS)


def next_line():
    return re.escape(f"test_failures.py:{sys._getframe(1).f_lineno + 1}: ")


def test_a_late_error_names_the_operator_and_the_line_that_recorded_it():
    table, good = torch.ones(4, 2, device="outboard"), torch.arange(3.0, device="outboard")
    line = next_line()
    rows = torch.nn.functional.embedding(torch.tensor([9], device="outboard"), table)
    table += rows
    good += 1
    with pytest.raises(IndexError, match=f"^embedding at {line}index 9 is out of range") as raised:
        good.cpu()
    assert isinstance(raised.value, ob.IndexOutOfRangeError)
    assert (good.tolist(), table.sum().item()) == ([1, 2, 3], 8)
    with pytest.raises(ob.IndexOutOfRangeError, match=f"no value, because of: embedding at {line}"):
        rows.cpu()


@pytest.mark.parametrize("fate", ["dropped", "overwritten", "only differentiated"])
def test_a_bad_index_is_reported_once_even_if_its_result_is_not_needed(fate):
    x = torch.ones(4, device="outboard", requires_grad=True)
    result = x.gather(0, torch.tensor([7], device="outboard"))
    if fate == "overwritten":
        result.detach().zero_()
    else:
        if fate == "only differentiated":
            result.sum().backward()
        del result
    with pytest.raises(IndexError, match="index 7 is out of range"):
        torch.outboard.synchronize()
    assert (x + 1).sum().item() == 8


def test_an_error_that_an_idle_program_has_met_waits_for_its_next_read():
    x = torch.ones(4, device="outboard")
    x += x[torch.tensor([4], device="outboard")]
    sending.send_quietly()
    with pytest.raises(IndexError, match="index 4 is out of range"):
        x.cpu()
    assert x.tolist() == [1] * 4


@pytest.mark.parametrize("bad_step", [0, 3])
@pytest.mark.parametrize(
    ("optimizer", "settings"),
    [
        (torch.optim.SGD, {"momentum": 0.9}),
        (torch.optim.AdamW, {"weight_decay": 0.5}),
        (torch.optim.NAdam, {}),
    ],
)
def test_a_step_with_a_bad_label_changes_nothing(optimizer, settings, bad_step):
    ours, theirs = (classifier(device, optimizer, **settings) for device in ("outboard", "cpu"))
    for step in range(6):
        for device, trained in (("outboard", ours), ("cpu", theirs)):
            x, y = batch(device, step)
            if step == bad_step:
                with pytest.raises(IndexError, match=r"out of (range|bounds)"):
                    train(*trained, x, y + 3)
            else:
                train(*trained, x, y)
    assert_same_weights(ours[0], theirs[0])


@pytest.mark.parametrize("arrives", [False, True])
def test_a_step_whose_outcome_is_unknown_is_never_applied_twice(arrives):
    x = torch.zeros(1, device="outboard")
    assert x.item() == 0
    send = RemoteGraph._send

    def lose(*args):
        if arrives:
            with mock.patch.object(outcomes, "note_effect"):
                send(*args)
        outcomes._annotate(error := ob.UnavailableError("lost"), None, "nobody knows")
        raise error

    x += 1
    doubled = 2 * x
    with mock.patch.object(RemoteGraph, "_send", lose), pytest.raises(ob.UnavailableError):
        torch.outboard.synchronize()
    assert x.item() == arrives
    with pytest.raises(ob.UnavailableError, match="has no value"):
        doubled.item()


def test_threads_may_train_side_by_side():
    def run(device, trained):
        for step in range(4):
            train(*trained, *batch(device, step))
        return trained[0]

    with ThreadPoolExecutor(2) as pool:
        models = [classifier("outboard") for _ in range(2)]
        for model in pool.map(run, ["outboard"] * 2, models):
            assert_same_weights(model, run("cpu", classifier("cpu")))


def test_a_program_goes_on_after_it_has_run_out_of_memory_or_time(tmp_path):
    code = """
import pytest
outboard.torch.use(ws := ob.connect().workspace("w"))
(model, optimizer), reference = classifier("outboard"), classifier("cpu")
kept = torch.arange(3, device="outboard") * 2
x, y = batch("outboard", 0)
with pytest.raises(torch.OutOfMemoryError, match=r"^\\w+ at (<string>|torch_loops.py):\\d+: "):
    train(model, optimizer, x.repeat(300_000, 1), y.repeat(300_000))
train(model, optimizer, x, y), train(*reference, *batch("cpu", 0))
assert_same_weights(model, reference[0])

# Together, these would not fit.
totals = [(x.repeat(100_000, 1) * k).exp().cumsum(0).max() for k in range(30)]
with counting() as counts:
    torch.outboard.synchronize()
assert counts["steps"] == 1

ws._remote.timeout = 0.5
kept += 1
a = torch.eye(1000, device="outboard")
for _ in range(1000):
    a = a @ a
with pytest.raises(ob.DeadlineError):
    a[0, 0].item()
ws._remote.timeout = None
assert kept.tolist() == [1, 3, 5]
"""
    with servers.TeamServer(tmp_path, "--quota", "100MB") as server:
        run_script(code, server.environment("ada"))


def test_dropped_connections_lose_and_repeat_no_step(server):
    code = """
from support.proxy import Proxy
with Proxy(os.environ["OUTBOARD_ADDRESS"]) as proxy:
    outboard.torch.use(ob.connect(proxy.address, os.environ["OUTBOARD_TOKEN"]).workspace("cut"))
    ours, theirs = classifier("outboard"), classifier("cpu")
    signal.signal(signal.SIGALRM, lambda *_: proxy.cut())
    for step in range(30):
        signal.setitimer(signal.ITIMER_REAL, random.Random(step).uniform(0.001, 0.02))
        train(*ours, *batch("outboard", step)), train(*theirs, *batch("cpu", step))
    signal.setitimer(signal.ITIMER_REAL, 0)
    assert_same_weights(ours[0], theirs[0])
"""
    run_script(code, server.environment)


def test_ctrl_c_at_any_point_leaves_values_that_the_program_gave(server):
    code = """
class Failing(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda *_: 1 / 0)

rng, interruptions = random.Random(0), 0
model, optimizer = classifier("outboard")
train(model, optimizer, *batch("outboard", 0))
count = torch.zeros(2, device="outboard")
is_armed = False

def interrupt(*_):
    if is_armed:
        raise KeyboardInterrupt

signal.signal(signal.SIGALRM, interrupt)
for trial in range(60):
    begun = done = int(count[0].item())
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 0.015), rng.choice([0, 0.002]))
            is_armed = True
            for _ in range(3):
                begun += 1
                count += 1
                done += 1
                loss = train(model, optimizer, *batch("outboard", trial, 2 + trial % 40))
                try:
                    Failing.apply(model[0].bias).sum().backward()
                except ZeroDivisionError:
                    pass
        finally:
            is_armed = False
            count.detach()  # An interruption may have been postponed until the next operator.
    except KeyboardInterrupt:
        interruptions += 1
    signal.setitimer(signal.ITIMER_REAL, 0)
    torch.set_grad_enabled(True)  # PyTorch's own `no_grad` can be interrupted too.
    assert count.tolist() in ([done] * 2, [begun] * 2)
    assert all(p.isfinite().all() for p in model.parameters())
    for state in optimizer.state.values():
        assert state["exp_avg"].isfinite().all()
print(interruptions)
"""
    assert int(run_script(code, server.environment)) > 10


def test_dropping_a_tensor_runs_no_python_in_which_ctrl_c_would_be_swallowed():
    x, calls = torch.ones(2, device="outboard"), []
    torch.outboard.synchronize()
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    del x
    sys.setprofile(None)
    assert not calls


def test_an_exception_in_backward_is_ordinary_and_a_forked_child_is_refused(server):
    code = """
import pytest, traceback
def hook(_):
    raise ValueError("from the hook")

x = torch.ones(2, device="outboard", requires_grad=True)
(y := x * 2).register_hook(hook)
with pytest.raises(ValueError, match="from the hook") as raised:
    y.sum().backward()
assert traceback.extract_tb(raised.tb)[-1].name == "hook"
(x * 3).sum().backward()
assert x.grad.tolist() == [3, 3]

if not (child := os.fork()):
    try:
        x.grad.add_(1).cpu()
    except ob.Error as error:
        os._exit("'spawn'" not in str(error))
    os._exit(2)
assert os.waitpid(child, 0)[1] == 0
assert x.grad.tolist() == [3, 3]
"""
    run_script(code, server.environment)


@pytest.mark.parametrize("good_before", [0, 1])
def test_a_backward_after_a_bad_index_adds_to_no_gradient(good_before):
    def gradients(device):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.Linear(2, 1)).to(device)

        def accumulate(index):
            model(torch.tensor([index], device=device)).sum().backward()
            torch.outboard.synchronize()

        for _ in range(good_before):
            accumulate(0)
        with pytest.raises(IndexError):
            accumulate(9)
        assert [p.grad is not None for p in model.parameters()] == [good_before] * 3
        accumulate(1)
        return [p.grad.cpu() for p in model.parameters()]

    torch.testing.assert_close(gradients("outboard"), gradients("cpu"))


def test_backwards_that_overlap_on_threads_leave_no_recomputation_behind():
    began, ended = threading.Barrier(2, timeout=30), threading.Event()

    def backward(hook):
        (y := torch.ones(1, requires_grad=True) * 2).register_hook(lambda _: hook() and None)
        y.backward()

    def second():
        began.wait()
        backward(lambda: (began.wait(), ended.wait(30)))

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(second)
        backward(lambda: (began.wait(), began.wait()))
        ended.set()
        future.result()
    assert not record.main.recomputed
