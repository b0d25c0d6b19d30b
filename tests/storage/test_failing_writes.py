"""With each call on the disk failing in turn, a change is whole and synced, or has not happened."""

import copy
import itertools
import shutil

import numpy as np
import pytest

from outboard_server.execution.residency import ManagedTensor
from outboard_server.state.contents import Contents, Image
from outboard_server.state.storage.folder import Checkpoint
from outboard_server.state.storage.renames import InDoubt
from outboard_server.state.storage.store import Store
from support.failing_disk import MODES, FailingDisk, Switch


def image_of(*values, **more):
    blobs = {str(at): ManagedTensor(np.full(4, value)) for at, value in enumerate(values)}
    return Image(Contents(blobs), **more)


def values_of(image):
    return [int(blob.read()[0]) for blob in image.contents.blobs.values()]


class Scene:
    """A workspace whose snapshot and checkpoint each have a file of their own."""

    def __init__(self, data):
        data.mkdir()
        self.store = Store(data)
        list(self.store.survey())
        self.folder = self.store.create("ada/w", old := image_of(1), 1, [])
        self.checkpoint("old", old)
        self.saved, self.changed = image_of(2, 3), image_of(4, grants={"bo": "read"})
        self.folder.save("ada/w", self.saved, 2)

    def checkpoint(self, name, image):
        self.folder.add_checkpoint(Checkpoint({}, name), image, True, lambda growth: None)

    def attributes(self):
        folder = self.folder
        return folder.path, copy.deepcopy(folder.outline), folder.nbytes, dict(folder.checkpoints)


def after_a_restart(data):
    """What a server would find, without disturbing the folder."""
    twin, found = shutil.copytree(data, data.with_name("copy")), {}
    for path, folder in Store(twin).survey():
        found[path] = values_of(folder.load()), folder.outline.grants
        for name in (checkpoint.name for checkpoint in folder.checkpoints.values()):
            found[name] = values_of(folder.load_checkpoint(name))
    found["aside"] = len(list(twin.glob("damaged/*/snapshot")))
    shutil.rmtree(twin)
    return {key: value for key, value in found.items() if value}


BEFORE = {"ada/w": ([2, 3], {}), "old": [1]}
CHANGES = {
    "save": (
        lambda s: s.folder.save("ada/w", s.changed, 3),
        BEFORE | {"ada/w": ([4], {"bo": "read"})},
    ),
    "checkpoint": (lambda s: s.checkpoint("new", s.saved), BEFORE | {"new": [2, 3]}),
    "replace a checkpoint": (lambda s: s.checkpoint("old", s.changed), BEFORE | {"old": [4]}),
    "delete a checkpoint": (lambda s: s.folder.delete_checkpoint("old"), {"ada/w": ([2, 3], {})}),
    "create": (
        lambda s: s.store.create("ada/new", image_of(5), 1, []),
        BEFORE | {"ada/new": ([5], {})},
    ),
    "fork": (
        lambda s: s.store.create("ada/new", s.saved, 1, [s.folder]),
        BEFORE | {"ada/new": ([2, 3], {})},
    ),
    "delete": (lambda s: s.store.delete(s.folder), {}),
    "move aside": (lambda s: s.store.move_aside(s.folder), {"aside": 1}),
    "copy aside": (lambda s: s.store.copy_aside(s.folder), BEFORE | {"aside": 1}),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_on_disk_or_has_not_happened(
    tmp_path, monkeypatch, name, mode, record_property
):
    change, after = CHANGES[name]
    data, switch = tmp_path / "data", Switch(tmp_path / "switch")
    disk = FailingDisk(data, switch, monkeypatch.setattr)
    for point in itertools.count():
        shutil.rmtree(data, ignore_errors=True)
        attributes = (scene := Scene(data)).attributes()
        switch.fail_at(point, mode)
        try:
            change(scene)
            error = None
        except OSError as raised:
            error = raised
        has_failed = switch.has_failed
        switch.repair()

        if error:
            assert scene.attributes() == attributes
            if isinstance(error, InDoubt):  # The disk has refused the undoing too.
                assert mode == "all from then on"
                assert after_a_restart(data) == after
            else:
                assert after_a_restart(data) == BEFORE
            assert values_of(scene.folder.load_checkpoint("old")) == [1]
            change(scene)
        assert after_a_restart(data) == after
        assert not disk.unsynced()
        if not has_failed:
            break
    assert point >= 3
    record_property("points", point)


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_in_doubt_is_taken_back_once_the_disk_works(tmp_path, monkeypatch, name):
    data, switch = tmp_path / "data", Switch(tmp_path / "switch")
    FailingDisk(data, switch, monkeypatch.setattr)
    for point in range(50):
        shutil.rmtree(data, ignore_errors=True)
        with (scene := Scene(data)).store.locked():
            switch.fail_at(point, "all from then on")
            with pytest.raises(OSError, match="Input/output") as raised:
                CHANGES[name][0](scene)
            switch.repair()
            scene.folder.save("ada/w", scene.saved, 2)  # as a server that stops does
        if raised.type is InDoubt:
            break
    assert "refused to undo" in str(raised.value)
    assert after_a_restart(data) == BEFORE
