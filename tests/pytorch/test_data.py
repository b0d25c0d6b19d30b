"""Data sets in other workspaces, and the batches that a PyTorch step draws from them."""

import itertools
import json

import numpy as np
import pytest
import torch

import outboard as ob
from outboard.torch import blob, function, persist, use
from outboard.torch.data import Epochs, random_crop, random_flip
from support import servers
from support.small_gpus import KIB, SMALL_GPUS
from support.torch_loops import assert_same_weights, classifier, train

IMAGES = np.random.default_rng(0).integers(1, 256, (20, 1, 2, 3), np.uint8)
LABELS = np.arange(20) % 3
_numbers = itertools.count()


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    with servers.TeamServer(tmp_path_factory.mktemp("team") / "data") as server:
        yield server.connect("ada"), server.connect("bob")


@pytest.fixture
def places(team, box):
    """Ada's data set, the same as Bob sees it, and the workspace in which he trains."""
    (ada, bob), name = team, f"data-{next(_numbers)}"
    data = ada.workspace(name)
    data.feed("images", IMAGES), data.feed("labels", LABELS), data.share("bob")
    use(ws := bob.workspace(f"on-{name}"))
    yield data, bob.workspace(f"ada/{name}"), ws
    use(box)


def test_a_tensor_reads_the_blob_as_it_is_and_a_write_stays_private(places):
    data, lent, ws = places
    ws.feed("labels", -LABELS)
    labels, own = blob(lent, "labels"), blob(ws, "labels")
    pick = function(lambda rows: (labels[rows], blob(lent, "labels")[rows], own[rows]))
    assert labels.tolist() == LABELS.tolist()
    assert [x.tolist() for x in pick(torch.tensor([1, 2]))] == [[1, 2], [1, 2], [-1, -2]]
    data.feed("labels", 2 * LABELS)
    assert [x[1].item() for x in pick.map(torch.tensor([[1], [2]] * 3))] == [2, 4] * 3
    before = own + 0
    ws.feed("labels", LABELS)
    assert (before.tolist(), own.tolist()) == ((-LABELS).tolist(), LABELS.tolist())
    labels.add_(1)
    assert (labels[1].item(), data.fetch("labels")[1]) == (3, 2)


@pytest.mark.parametrize("drop_last", [False, True])
def test_epochs_are_those_of_a_native_function(places, drop_last):
    _, lent, ws = places
    ours = Epochs(ws, "ours", 8, seed=5, drop_last=drop_last)
    native = ob.data.Epochs(ws, "native", 8, seed=5, drop_last=drop_last)
    theirs = ws.function(lambda: native.next(lent["images"], lent["labels"]))
    images, labels = blob(lent, "images"), blob(lent, "labels")
    recorded = function(lambda: ours.next(images, labels))
    for draw in [recorded, recorded, lambda: ours.next(images, labels)] * 2:
        np.testing.assert_equal([x.cpu().numpy() for x in draw()], list(theirs()))
    assert ours.epoch.item() == ws.fetch("native/epoch") == (3 if drop_last else 2)
    with pytest.raises(ob.InvalidArgumentError, match="an Epochs with a name of its own"):
        ours.next(labels[:10])
    with pytest.raises(ob.ShapeError, match="equally many rows"):
        ours.next(images, labels[:10])
    with pytest.raises(ob.InvalidArgumentError, match="on the device"):
        ours.next(torch.ones(20))


def test_a_fork_of_a_checkpoint_goes_on_exactly_and_nothing_is_copied(places):
    _, lent, ws = places

    def start(ws, seed, steps, **options):
        model, optimizer = classifier("cpu")
        torch.manual_seed(seed)  # A run that resumes must not depend on this.
        count = torch.zeros(())
        persist(ws, model=model, optimizer=optimizer, count=count)
        epochs, images = Epochs(ws, "order", 8), blob(lent, "images")

        @function
        def step():
            x, y = epochs.next(images, blob(lent, "labels"))
            x = random_flip(random_crop(x, (2, 3), padding=1))
            count.add_(1)
            return train(model, optimizer, x.flatten(1) / 255, y)

        def evaluate():
            return (count - 4).abs() + 0 * images.sum()

        return model, step.start(steps=steps, evaluate=evaluate, **options).wait()

    whole, job = start(ws, seed=1, steps=9, keep_best=True)
    losses = [x.item() for x in job.results()]
    assert {
        x.partition("/")[0] for x, spec in ws.blobs().items() if spec.shape[:1] == (20,)
    } == set()
    resumed, job = start(ws.fork(f"{ws.name}-b", checkpoint=job.best.checkpoint), seed=2, steps=5)
    assert [x.item() for x in job.results()] == losses[4:]
    assert_same_weights(resumed, whole.cpu())


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda data: data.unshare("bob"), ob.WorkspaceNotFoundError),
        (lambda data: data.delete("labels"), ob.BlobNotFoundError),
        (lambda data: data.feed("labels", LABELS[:7]), ob.StaleGraphError),
    ],
)
def test_losing_the_data_set_loses_nothing_else(places, change, error):
    data, lent, _ = places
    labels, total = blob(lent, "labels"), torch.zeros(2, device="outboard")
    step = function(lambda: total.add_(labels.sum()))
    step()
    change(data)
    other = total * 2
    for read in step, labels.tolist, lambda: (labels + 1).tolist():
        with pytest.raises(error):
            read()
    assert (total.tolist(), other.tolist()) == ([19, 19], [38, 38])


def test_a_blob_must_exist_on_the_server_of_the_device(places, box):
    _, lent, _ = places
    with pytest.raises(ob.BlobNotFoundError, match="no blob 'lables'"):
        blob(lent, "lables")
    labels = blob(lent, "labels")
    use(box)
    with pytest.raises(ob.UnsupportedError, match="server that the device has left"):
        labels.tolist()
    with pytest.raises(ob.InvalidArgumentError, match="on another server"):
        blob(lent, "labels")


def test_each_image_gets_a_crop_and_a_flip_of_its_own():
    torch.manual_seed(0)
    image = IMAGES[:2, 0]  # It has two channels.
    images = torch.from_numpy(image).to("outboard").expand(200, -1, -1, -1)
    padded = np.pad(image, [(0, 0), (1, 1), (2, 2)])
    crops = [padded[:, y : y + 3, x : x + 4] for y in range(2) for x in range(4)]
    for draw, expected in [
        (lambda: random_crop(images, (3, 4), (1, 2)), crops),
        (lambda: random_flip(images), [image, image[:, :, ::-1]]),
        (lambda: random_flip(images, 1.0, vertical=True), [image[:, ::-1]]),
    ]:
        assert {x.tobytes() for x in function(draw)().cpu().numpy()} == {
            x.tobytes() for x in expected
        }
    with pytest.raises(ob.InvalidArgumentError, match="exceeds images"):
        random_crop(images, 5, 1)


def test_only_the_batch_of_a_data_set_that_is_too_large_goes_to_the_gpu(box, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (8192, KIB), np.uint8)
    path = tmp_path / "counts"
    with servers.scripted(SMALL_GPUS, path) as server, ob.connect(*server[:2]) as client:
        data, ws = (client.workspace(name, device="cuda:0") for name in ("data", "model"))
        data.feed("images", pixels), data.feed("numbers", np.arange(8192))
        try:
            epochs = Epochs(ws, "order", 8)
            images, numbers = blob(data, "images"), blob(data, "numbers")
            step = function(lambda: (*epochs.next(images, numbers), images[:2].clone()))
            for batch, rows, first in [step(), *step.start(steps=3).wait().results()]:
                np.testing.assert_array_equal(batch.cpu(), pixels[rows.cpu()])
                np.testing.assert_array_equal(first.cpu(), pixels[:2])
            assert json.loads(path.read_text())["uploaded"] < 256 * KIB
        finally:
            use(box)
