"""ob.data: shuffled epochs, crops, flips and evaluation in batches."""

import itertools
from collections import Counter

import numpy as np
import pytest
import scipy.stats

import outboard as ob
from support.table import node

IMAGES = np.random.default_rng(0).integers(1, 256, (200, 2, 5, 4), np.uint8)
LAYOUTS = {"NCHW": (0, 1, 2, 3), "NHWC": (0, 2, 3, 1)}


def drawing(ws, count, size, **options):
    """A function that draws a batch of the numbers below `count`."""
    ws.feed("numbers", np.arange(count))
    epochs = ob.data.Epochs(ws, "order", size, **options)
    return ws.function(lambda: epochs.next(ws["numbers"]))


def orders(ws, count, how_many):
    """The orders of so many epochs, from one run."""

    def order(epoch):
        return node("outboard.NextBatch", 3, size=count)(epoch, 0, 0, ob.arange(count))[2]

    return ws.function(ob.vmap(order))(np.arange(how_many))


@pytest.mark.parametrize(("count", "size"), [(1, 1), (2, 1), (16, 4), (23, 5), (1000, 384)])
def test_each_row_comes_once_in_each_epoch(ws, count, size):
    draw = drawing(ws, count, size)
    drawn = np.concatenate([draw() for _ in range(-(-3 * count // size))])
    epochs = drawn[: 3 * count].reshape(3, count)
    np.testing.assert_array_equal(np.sort(epochs), np.tile(np.arange(count), (3, 1)))
    assert count < 16 or len(set(map(tuple, epochs))) == 3
    assert (ws.fetch("order/epoch"), ws.fetch("order/taken")) == divmod(len(drawn), count)


def test_dropping_the_last_batch_leaves_out_other_rows_each_time(ws):
    draw = drawing(ws, 23, 5, drop_last=True)
    epochs = [frozenset(np.concatenate([draw() for _ in range(4)])) for _ in range(3)]
    assert [len(epoch) for epoch in set(epochs)] == [20] * 3
    assert ws.fetch("order/epoch") == 3


def test_several_tensors_give_the_same_rows_eagerly_too(ws):
    ws.feed("images", IMAGES)
    epochs = ob.data.Epochs(ws, "order", 150)
    traced = ws.function(lambda: epochs.next(ws["images"], np.arange(200)))()
    for images, rows in (traced, epochs.next(ws["images"], np.arange(200))):
        np.testing.assert_array_equal(np.asarray(images), IMAGES[np.asarray(rows)], strict=True)
    assert epochs.epoch.item() == 1


def test_a_fork_goes_on_exactly_unless_it_has_another_seed(ws, client):
    draw = drawing(ws, 50, 8, seed=5)
    draw()
    forks = [ws.fork(f"{ws.name}-{k}") for k in range(2)]
    same, other = (drawing(fork, 50, 8, seed=5 + k) for k, fork in enumerate(forks))
    expected = [draw().tolist() for _ in range(8)]
    assert [same().tolist() for _ in range(8)] == expected
    assert other().tolist() != expected[0]
    for fork in forks:
        client.delete_workspace(fork.name)


def test_the_order_follows_the_workspaces_seed_at_the_first_batch(ws):
    draw = drawing(ws, 50, 25)

    def order(seed, later_seed):
        ws.feed("order/epoch", np.int64(0))
        ws.seed(seed)
        first = draw().tolist()
        ws.seed(later_seed)
        return first + draw().tolist()

    assert sorted(order(1, 2)) == list(range(50))
    assert order(1, 2) == order(1, 3) != order(2, 2)


@pytest.mark.parametrize("is_traced", [False, True])
def test_an_epochs_object_keeps_to_one_data_set(ws, is_traced):
    ws.feed("train", np.arange(20)), ws.feed("valid", np.arange(20))
    whole, parts = (ob.data.Epochs(ws, name, 4) for name in ("whole", "parts"))

    def run(body):
        return ws.function(body)() if is_traced else body().numpy()

    run(lambda: whole.next(ws["train"])), run(lambda: parts.next(ws["train"][:15]))
    with pytest.raises(ob.InvalidArgumentError, match=r"from 'train' in .* from 'valid' in"):
        run(lambda: whole.next(ws["valid"]))
    with pytest.raises(ob.InvalidArgumentError, match=r"from 15 rows, .* from 5 rows"):
        run(lambda: parts.next(ws["train"][15:]))
    ws.feed("train", np.arange(100, 130))
    assert run(lambda: whole.next(ws["train"])).min() >= 100
    assert (ws.fetch("whole/taken"), ws.fetch("parts/taken")) == (8, 4)


@pytest.mark.parametrize("augment", [lambda x: ob.data.random_crop(x, 3), ob.data.random_flip])
def test_an_eager_draw_on_another_workspaces_data_follows_the_with_block(ws, client, augment):
    data = client.workspace(f"{ws.name}-data")
    data.feed("images", IMAGES)
    ws.seed(0)
    expected = ws.function(augment)(IMAGES)
    ws.seed(0)
    with ws:
        np.testing.assert_array_equal(augment(data["images"]).numpy(), expected)
    client.delete_workspace(data.name)


def test_a_batch_copies_nothing_of_the_size_of_the_data_set(ws):
    epochs = ob.data.Epochs(ws, "order", 64)
    step = ws.function(lambda: epochs.next(ws["rows"][:3_000_000]))
    ws.feed("rows", np.zeros(4_000_000, np.uint8))
    profile = step.profile()
    assert max(profile.peak_bytes, *(row.written_bytes for row in profile.rows())) < 200_000


@pytest.mark.parametrize("count", [3, 5])
def test_all_orders_of_a_few_rows_are_equally_likely(ws, count):
    seen = Counter(map(tuple, orders(ws, count, 12_000).tolist()))
    counts = [seen[order] for order in itertools.permutations(range(count))]
    assert scipy.stats.chisquare(counts).pvalue > 1e-3


def test_a_rows_place_tells_nothing_of_it_or_of_its_neighbours(ws):
    count, bins = 4099, 32
    drawn = orders(ws, count, 30)
    places, width = np.broadcast_to(np.arange(count), drawn.shape), 65  # that of the grid
    pairs = [(places, drawn), (drawn[:-1], drawn[1:])]
    pairs += [(drawn[:, :-gap], drawn[:, gap:]) for gap in (1, width)]
    for a, b in pairs:
        for coarse in (lambda x: x.ravel() * bins // count, lambda x: x.ravel() % width):
            table = scipy.stats.contingency.crosstab(coarse(a), coarse(b)).count
            assert scipy.stats.chi2_contingency(table).pvalue > 1e-3


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_image_is_cropped_at_a_place_of_its_own(ws, layout):
    crop = ws.function(lambda x: ob.data.random_crop(x, (5, 3), (1, 1), layout=layout, seed=0))
    crops = crop(IMAGES.transpose(LAYOUTS[layout])).transpose(np.argsort(LAYOUTS[layout]))
    padded = np.pad(IMAGES, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (5, 3), (2, 3))
    matches = (windows == crops[:, :, None, None]).all((1, 4, 5)).reshape(200, 3 * 4)
    assert crops.dtype == np.uint8
    assert (matches.sum(1) == 1).all()
    assert scipy.stats.chisquare(matches.sum(0)).pvalue > 1e-3


@pytest.mark.parametrize("vertical", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_image_is_flipped_or_not_by_itself(ws, layout, vertical):
    images = ws.tensor(IMAGES.transpose(LAYOUTS[layout]))
    flips = ob.data.random_flip(images, 0.25, vertical=vertical, layout=layout, seed=0).numpy()
    flips = flips.transpose(np.argsort(LAYOUTS[layout]))
    is_flipped = (flips != IMAGES).any((1, 2, 3), keepdims=True)
    expected = np.where(is_flipped, np.flip(IMAGES, 2 if vertical else 3), IMAGES)
    np.testing.assert_array_equal(flips, expected, strict=True)
    assert scipy.stats.binomtest(is_flipped.sum(), 200, 0.25).pvalue > 1e-3


def test_crops_are_new_at_each_call_and_follow_the_batch_size(ws):
    augment = ws.function(lambda x: ob.data.random_flip(ob.data.random_crop(x, 4, 2)))
    assert not np.array_equal(augment(IMAGES), augment(IMAGES))
    assert [augment(IMAGES[:n]).shape for n in (7, 9, 1)] == [(n, 2, 4, 4) for n in (7, 9, 1)]


@pytest.mark.parametrize("size", [50, 64, 200, 1000])
def test_a_function_in_batches_sees_every_row(ws, size):
    def measure(images, numbers):
        return {"sum": images.sum((1, 2, 3)) + numbers, "corner": images[:, :, 0, 0]}

    def evaluate():
        return ob.data.in_batches(measure, ws["images"], np.arange(200), batch_size=size)

    ws.feed("images", IMAGES)
    expected = measure(IMAGES.astype(np.int64), np.arange(200))
    np.testing.assert_equal(ws.function(evaluate)(), expected)
    np.testing.assert_equal({k: x.numpy() for k, x in evaluate().items()}, expected)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: ob.data.random_crop(x, 6), r"a crop of \[6, 6\] exceeds NCHW images"),
        (lambda x: ob.data.random_crop(x, 2, -1), "padding must be one or two numbers"),
        (lambda x: ob.data.random_flip(x[0]), "has 4 axes, not 3"),
        (lambda x: ob.data.random_flip(x, layout="CHW"), "layout must be"),
        (lambda x: ob.data.in_batches(ob.sum, x, batch_size=8), "a row for each row"),
        (lambda x: ob.data.in_batches(ob.add, x, x[1:], batch_size=8), "equally many rows"),
        (lambda x: ob.data.in_batches(abs, x, batch_size=0), "at least 1"),
    ],
)
def test_wrong_arguments_are_named(ws, use, message):
    with pytest.raises(ob.InvalidArgumentError, match=message):
        ws.function(use)(IMAGES)
