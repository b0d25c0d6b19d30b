"""Indices, masks and shapes that depend on contents, against the CPU."""

import pytest
import torch
from torch.nn import functional

from outboard import CheckError, IndexOutOfRangeError
from support.torch_loops import counting

DEVICE = "outboard"
ROWS, MASK = torch.tensor([2, 0, -1]), torch.tensor([True, False, True, True])


def grid(device=DEVICE):
    return (torch.arange(24.0, device=device).view(3, 4, 2) * 7) % 11


def assigned(x, key, value):
    x = x.clone()
    x[key] = value
    return x


KEYS = {
    "a list": lambda x: [2, 0],
    "a CPU tensor": lambda x: (slice(None), ROWS),
    "both devices": lambda x: (ROWS, slice(1, 3), ROWS.to(x.device) % 2),
    "a CPU mask": lambda x: (slice(None), MASK),
    "a mask": lambda x: x > 4,
    "a mask of rows": lambda x: x[..., 0] > 4,
    "a mask in the middle": lambda x: (slice(None), MASK.to(x.device)),
    "a mask and an index": lambda x: (ROWS % 2 + torch.tensor([0, 1, 1]), MASK.to(x.device)),
    "an empty mask": lambda x: x > 99,
    "a truth": lambda x: True,
}


@pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
def test_reads_writes_and_their_gradients_are_the_cpus(key):
    def run(device):
        x = grid(device).requires_grad_()
        part = x[key(x)]
        results = [part, assigned(x, key(x), -1), assigned(x, key(x), x[0, 0, 1] * 2)]
        sum(y.square().sum() for y in results).backward()
        return [y.cpu() for y in (*results, assigned(x, key(x), part + 1), x.grad)]

    torch.testing.assert_close(run(DEVICE), run("cpu"))


def test_writing_the_same_to_all_that_a_mask_marks_reads_nothing():
    x = grid()
    with counting() as counts:
        x[x > 4] = 0
        x[:, x[0, :, 0] > 1] = torch.ones(2, device=DEVICE)
        x.masked_scatter_(x == 1, grid())
    assert counts["steps"] == 0


BY_POSITION = {
    "index_select": lambda x, i: x.index_select(0, i),
    "index_add": lambda x, i: x.index_add(0, i, x[:1]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:1]),
    "gather": lambda x, i: x.gather(0, i.view(1, 1, 1)),
    "scatter": lambda x, i: x.scatter(0, i.view(1, 1, 1), 1),
    "embedding": lambda x, i: functional.embedding(i, x.flatten(1)),
    "one_hot": lambda x, i: functional.one_hot(i, 3),
}


@pytest.mark.parametrize("position", [-1, 3])
@pytest.mark.parametrize("call", BY_POSITION.values(), ids=BY_POSITION)
def test_an_index_out_of_range_fails_the_step_with_no_read_of_its_own(call, position):
    with pytest.raises((IndexError, RuntimeError)):
        call(grid("cpu"), torch.tensor([position]))
    with counting() as counts:
        result = call(grid(), torch.tensor([position], device=DEVICE))
    assert counts["steps"] == 0
    with pytest.raises(IndexOutOfRangeError, match=rf"test_indexing\.py:\d+: index {position} is"):
        result.cpu()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x[MASK],
        lambda x: assigned(x, ROWS, x[:2]),
        lambda x: assigned(x, ROWS, x.double()),
        lambda x: assigned(x, x[..., 0] > 4, x[0, :, 0]),
        lambda x: x.index_add(0, ROWS.abs().to(x.device), x[:, :1]),
        lambda x: x.masked_select(x),
        lambda x: (x.flatten().long() - 1).bincount(),
    ],
)
def test_what_does_not_fit_is_refused_at_once(call):
    for device in ("cpu", DEVICE):
        with pytest.raises((IndexError, RuntimeError)):
            call(grid(device))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.masked_scatter(x > 0, x[0]),
        lambda x: x.repeat_interleave((ROWS + 1).to(x.device), 0, output_size=5),
    ],
)
def test_counts_that_do_not_fit_fail_the_step(call):
    with pytest.raises(RuntimeError):
        call(grid("cpu"))
    with pytest.raises(CheckError):
        call(grid()).cpu()


BY_CONTENTS = {
    "nonzero": lambda x: [(x > 4).nonzero()],
    "unique": lambda x: x.long().unique(return_inverse=True, return_counts=True),
    "unique with NaN": lambda x: [(x - 2).sqrt().unique()],
    "unique slices": lambda x: (x > 8).unique(dim=1, return_inverse=True, return_counts=True),
    "consecutive": lambda x: (x > 2).unique_consecutive(return_inverse=True, return_counts=True),
    "bincount": lambda x: [x.flatten().int().bincount(x.flatten(), minlength=5)],
    "repeat_interleave": lambda x: [x.flatten().repeat_interleave(x.flatten().long() % 3)],
}


@pytest.mark.parametrize("rows", [3, 0])
@pytest.mark.parametrize("call", BY_CONTENTS.values(), ids=BY_CONTENTS)
def test_shapes_that_depend_on_contents_are_the_cpus(call, rows):
    source = slice(None), slice(rows)
    ours, theirs = ([y.cpu() for y in call(grid(device)[source])] for device in (DEVICE, "cpu"))
    torch.testing.assert_close(ours, theirs, equal_nan=True)


CHANGING = {
    "arange": lambda x, i: torch.arange(i, 2 * i, device=x.device),
    "full": lambda x, i: torch.full([i], i, device=x.device),
    "a row": lambda x, i: x[i] + 1,
    "a batch": lambda x, i: x[i * 2 : (i + 1) * 2] + 1,
    "a prefix": lambda x, i: x[:, :i].tril(i // 2),
    "a cache": lambda x, i: assigned(x, (slice(None), i), x[0]),
    "a mask": lambda x, i: x[x < i],
    "padding": lambda x, i: functional.pad(x, [i, 20 - i], value=i),
}


@pytest.mark.parametrize("call", CHANGING.values(), ids=CHANGING)
def test_positions_that_change_need_no_new_graph(call):
    ours, theirs = (torch.arange(900.0).view(30, 30).to(device) for device in (DEVICE, "cpu"))
    for i in range(2, 13):
        with counting() as counts:
            assert torch.equal(call(ours, i).cpu(), call(theirs, i))
        assert i < 7 or counts["graphs"] == 0
