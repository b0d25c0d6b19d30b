"""What a program's loops ask of the server: round trips, graphs, plans and memory."""

import gc
import json
import time

import grpc
import pytest
import torch
from torch import nn

from support import servers
from support.raw_calls import RawCalls
from support.torch_loops import assert_same_weights, batch, classifier, counting, train


def usage(server):
    with grpc.insecure_channel(server.address) as channel:
        (row,) = RawCalls(channel, server.token, "none", 30).call("GetOverview", b"")[0].users
    return row


def loop(device, reads=(), every=1, clips=False, sizes=(5,)):
    """Yields the model after each step. The rate first changes in the tenth."""
    model, optimizer = classifier(device)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10, 0.5)
    for step in range(1000):
        due = reads if step % every == 0 else ()
        x, y = batch(device, step, sizes[step % len(sizes)])
        if "mask" in due:
            assert (y >= 0).all()
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(scores := model(x), y)
        if "early" in due:
            loss.item()
        loss.backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        scheduler.step()
        if "loss" in due:
            loss.item()
        if "accuracy" in due:
            (scores.argmax(1) == y).float().mean().item()
        yield model


LOOPS = {
    "no read": {},
    "before backward": {"reads": ["early"]},
    "after the step": {"reads": ["loss"]},
    "every tenth step": {"reads": ["loss", "accuracy"], "every": 10},
    "accuracy": {"reads": ["loss", "accuracy"]},
    "early and accuracy": {"reads": ["early", "accuracy"]},
    "mask": {"reads": ["mask", "loss"]},
    "mask and early": {"reads": ["mask", "early"]},
    "clipping": {"reads": ["loss"], "clips": True},
    "smaller last batch": {"reads": ["loss"], "sizes": (5, 5, 3)},
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", LOOPS.values(), ids=LOOPS)
def test_a_warm_step_is_at_most_two_round_trips_and_compiles_nothing(options, server):
    ours, theirs = loop("outboard", **options), loop("cpu", **options)
    for _ in range(4):
        next(ours), next(theirs)
    cached = usage(server).memory_cached
    for _ in range(20):
        with counting() as counts:
            models = next(ours), next(theirs)
        assert counts["graphs"] == 0
        assert 1 <= counts["steps"] <= 2
    assert usage(server).memory_cached == cached
    assert_same_weights(*models)


def by_hand(device):
    model, _ = classifier(device)
    for step in range(10_000):
        nn.functional.cross_entropy(model((data := batch(device, step))[0]), data[1]).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= parameter.grad / (step + 10.0)
                parameter.grad = None
        yield model


def accumulating(device):
    model, optimizer = classifier(device)
    for step in range(10_000):
        nn.functional.cross_entropy(model((data := batch(device, step))[0]), data[1]).backward()
        if step % 4 == 3:
            optimizer.step()
            optimizer.zero_grad()
        yield model


def inferring(device):
    model, _ = classifier(device)
    for step in range(10_000):
        with torch.no_grad():
            scores = model(batch(device, step)[0])
            model[2].bias.lerp_(scores.mean(0), 0.001)
        yield model


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("program", "steps"), [(loop, 1000), (by_hand, 50), (accumulating, 50), (inferring, 1500)]
)
def test_memory_is_flat_on_both_sides_although_nothing_is_read(program, steps, server):
    def measure():
        gc.collect()
        return len(gc.get_objects()), usage(server).memory_used

    ours, theirs = program("outboard"), program("cpu")
    for _ in range(steps * 2 // 5):
        next(ours), next(theirs)
    before = measure()
    with counting() as counts:
        for _ in range(steps * 3 // 5):
            models = next(ours), next(theirs)
    objects, nbytes = (now - then for now, then in zip(measure(), before, strict=True))
    assert counts["graphs"] == 0
    assert counts["steps"] <= steps * 3 // 5
    assert objects < 5000  # A record that is half full has some thousands.
    assert nbytes < 10_000
    assert_same_weights(*models)


def test_an_idle_program_frees_what_only_its_record_refers_to(server):
    large = torch.ones(1 << 22, device="outboard")
    torch.outboard.synchronize()
    before = usage(server).memory_used
    total = large.sum()
    del large
    deadline = time.monotonic() + 60
    while usage(server).memory_used > before - (15 << 20):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert total.item() == 1 << 22


def test_lengths_that_keep_changing_settle_on_a_few_graphs():
    model, optimizer = classifier("outboard")
    for size in range(2, 6):
        train(model, optimizer, *batch("outboard", size, size))
    with counting() as counts:
        for size in range(6, 30):
            train(model, optimizer, *batch("outboard", size, size))
    assert counts == {"steps": 24}


def repeats(x, step, _):
    for _ in range(step):
        x = x.tanh()
    return x


def stacks(x, _, history):
    history.append(x.detach())
    return torch.stack(history)


def pools(x, step, _):
    return torch.nn.functional.avg_pool1d(x.new_ones(1, 1, 64), step + 1, 1)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (repeats, r"tanh at test_loops.py:\d+ ran 1\d time\(s\) in this iteration, and \d+ in"),
        (stacks, r"(stack|cat) at test_loops.py:\d+ takes 1\d inputs where .* growing list"),
        (pools, r"pool2d at test_loops.py:\d+ has another setting: its \w+ was"),
    ],
)
def test_a_loop_that_keeps_compiling_is_told_once_why(change, words):
    x, history = torch.ones(3).to("outboard"), []
    with pytest.warns(RuntimeWarning, match=words) as caught:
        _ = [change(x, step, history).sum().item() for step in range(1, 26)]
    assert len(caught) == 1
    assert caught[0].filename == __file__


def test_a_plain_loop_replays_its_cuda_graphs(tmp_path):
    code = """
from support.raw_calls import RawCalls
from support.torch_loops import *
import outboard.torch
model, optimizer = classifier("outboard")
for step in range(60):
    loss = train(model, optimizer, *(data := batch("outboard", step)))
"""
    with servers.scripted(servers.COUNTING_GPU, tmp_path / "counts") as server:
        servers.run_python(code, env=server.environment, cwd=servers.TESTS)
    counts = json.loads((tmp_path / "counts").read_text())
    assert counts["captures"] <= 4
    assert counts["graph launches"] >= 50
