"""One workspace's files, without a server."""

import gc
import os
import shutil
import tracemalloc
import weakref

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from outboard_protocol.v1 import graph_pb2
from outboard_server.compiler.primitives import RandomStream
from outboard_server.execution.residency import ManagedTensor
from outboard_server.state.contents import Contents, Image, JobRecord
from outboard_server.state.receipts import Receipt, SavedSequence
from outboard_server.state.storage import files, integrity
from outboard_server.state.storage.folder import Checkpoint, Folder
from outboard_server.state.storage.schedule import Schedule

DTYPES = [name.removeprefix("DTYPE_").lower() for name in graph_pb2.Dtype.keys()[1:]]
MIB = 1 << 20


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "folder").mkdir()
    return Folder(tmp_path / "folder")


def filled(value, nbytes=8):
    return ManagedTensor(np.full(nbytes, value, np.uint8))


def save(folder, blobs):
    folder.save("ada/x", image := Image(Contents(dict(blobs))), 0)
    return image


def checkpoint(folder, name, blobs):
    folder.add_checkpoint(Checkpoint({}, name), save(folder, blobs), False, lambda growth: None)


def arrays(image):
    return {name: blob.read() for name, blob in image.contents.blobs.items()}


def firsts(image):
    return {name: int(array[0]) for name, array in arrays(image).items()}


def tensor_files(folder):
    return set(folder.path.glob("*.safetensors"))


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def test_every_dtype_shape_layout_and_name_survives_in_files_that_the_library_reads(folder):
    grid = np.arange(600_000, dtype=np.int32).reshape(1000, 600)
    given = {
        f"{dtype}{shape}": np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)
        for dtype in DTYPES
        for shape in [(), (0,), (2, 0, 3), (3, 5)]
    }
    given |= {"transposed": grid.T, "strided": grid[::-3, 7], "wide": np.broadcast_to(1.5, (9, 9))}
    given |= {"nan": np.array([0x7FC1], np.uint16).view(ml_dtypes.bfloat16)}
    names = ["__metadata__", "../x", "/", "a", "A", '\0\n"', "é😀", "files", "x" * 1024]
    given |= {name: np.array(number) for number, name in enumerate(names)}
    save(folder, {name: ManagedTensor(array) for name, array in given.items()})

    (file,) = tensor_files(folder)
    by_library = {k.removeprefix("blob/"): v for k, v in safetensors.numpy.load_file(file).items()}
    for found in arrays(Folder(folder.path).load()), by_library:
        assert found.keys() == given.keys()
        for name, array in given.items():
            assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape)
            assert found[name].tobytes() == array.tobytes()


def test_the_rest_of_an_image_survives(folder):
    shared = filled(1)
    image = Image(
        Contents({"a": shared, "b": shared}, {("f", RandomStream(-(2**63), 3)): filled(2)}),
        grants={"bo": "read"},
        jobs={"j": JobRecord(b"running\xff", (filled(3),))},
        sequences={
            "l": SavedSequence(
                4, {4: Receipt(2, [filled(4)]), 5: Receipt(1, None), 6: Receipt(1, [])}
            )
        },
        device="cuda:7",
    )
    image.history.advance()
    folder.save("ada/x", image, 123)

    loaded = (again := Folder(folder.path)).load()
    assert (outline := again.outline) == folder.outline
    assert (again.nbytes, folder.nbytes) == (123, 123)
    assert (outline.grants, outline.client) == ({"bo": "read"}, "")
    assert outline.jobs == {"j": (b"running\xff", ())}
    assert (loaded.grants, loaded.device) == (image.grants, "cuda:7")
    assert loaded.history == image.history.copy()
    assert loaded.contents.blobs["a"].is_shared  # or a write to it would change "b" too
    assert loaded.contents.streams["f", RandomStream(-(2**63), 3)].read()[0] == 2
    assert (loaded.jobs["j"].state, loaded.jobs["j"].tensors[0].read()[0]) == (b"running\xff", 3)
    sequence = loaded.sequences["l"]
    runs, (output,) = sequence.receipts[4]
    assert (sequence.acknowledged, runs, output.read()[0]) == (4, 2, 4)
    assert (sequence.receipts[5], sequence.receipts[6]) == ((1, None), (1, []))


def test_only_what_changed_is_written_even_after_loading(folder):
    save(folder, {"frozen": filled(1, MIB), "head": filled(2)})
    before, folder = tensor_files(folder), Folder(folder.path)
    save(folder, folder.load().contents.blobs | {"head": filled(3)})
    (added,) = tensor_files(folder) - before
    assert added.stat().st_size < 200
    assert firsts(Folder(folder.path).load()) == {"frozen": 1, "head": 3}


def test_an_unchanged_image_touches_no_file(folder):
    image = save(folder, {"a": filled(1)})
    before = {path: path.stat().st_ino for path in folder.path.iterdir()}
    folder.save("ada/x", image, 0)
    assert {path: path.stat().st_ino for path in folder.path.iterdir()} == before


def test_a_small_tensor_keeps_no_large_file_alive(folder):
    small = filled(2)
    save(folder, {"large": filled(1, MIB), "small": small})
    save(folder, {"small": small})
    assert sum(file.stat().st_size for file in tensor_files(folder)) < 200
    assert firsts(Folder(folder.path).load()) == {"small": 2}


def test_many_small_saves_leave_few_files(folder):
    blobs = {}
    for number in range(80):
        save(folder, blobs := blobs | {str(number): filled(number)})
    assert len(tensor_files(folder)) <= 33
    assert firsts(Folder(folder.path).load()) == {str(number): number for number in range(80)}


def test_many_tensors_take_few_syncs_each_before_what_depends_on_it(folder, monkeypatch):
    synced = []

    def note(descriptor):
        synced.append((os.fstat(descriptor).st_ino, (folder.path / "snapshot").exists()))

    monkeypatch.setattr(os, "fsync", note)
    save(folder, {str(number): filled(1) for number in range(3000)})
    paths = *tensor_files(folder), folder.path / "snapshot", folder.path
    data, manifest, parent = (path.stat().st_ino for path in paths)
    assert synced == [(data, False), (parent, False), (manifest, False), (parent, True)]


def test_what_is_on_disk_is_not_kept_in_memory(folder):
    tensor = filled(1)
    save(folder, {"a": tensor})
    reference = weakref.ref(tensor)
    del tensor
    gc.collect()
    assert reference() is None


def test_a_large_blob_is_never_copied(folder):
    blobs = {"plain": filled(1, 24 * MIB), "turned": ManagedTensor(np.ones((3 << 10, 1 << 10)).T)}
    tracemalloc.start()
    try:
        save(folder, blobs)
        assert tracemalloc.get_traced_memory()[1] < 4 * MIB
        Folder(folder.path).load()
        assert tracemalloc.get_traced_memory()[1] < (48 + 4) * MIB
    finally:
        tracemalloc.stop()


def test_a_file_that_vanishes_under_a_loaded_workspace_is_written_again(folder):
    image = save(folder, {"a": filled(1)})
    tensor_files(folder).pop().unlink()
    folder.save("ada/x", image, 0)
    assert firsts(Folder(folder.path).load()) == {"a": 1}


def test_a_crash_at_any_step_of_a_save_leaves_the_old_or_the_new(folder, tmp_path, monkeypatch):
    checkpoint(folder, "first", {"a": filled(0)})
    save(folder, {"a": filled(1), "b": filled(1)})
    remains, fsync = [], os.fsync

    def copy_first(descriptor):
        remains.append(shutil.copytree(folder.path, tmp_path / str(len(remains))))
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", copy_first)
        save(folder, {"a": filled(2), "b": filled(2)})
    found = []
    for path in remains:
        found.append(tuple(firsts((after := Folder(path)).load()).values()))
        assert firsts(after.load_checkpoint("first")) == {"a": 0}
        assert len(contents(path)) == 4  # two manifests with a file each, and no litter
    assert found == sorted(found)
    assert set(found) == {(1, 1), (2, 2)}


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"\xff")


def overwrite_and_put_the_time_back(path):
    before = path.stat()
    overwrite(path)
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # until the clock ticks
        overwrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def swap(path):
    overwrite(other := shutil.copy2(path, path.with_name("other")))
    shutil.copystat(path, other)
    other.replace(path)


@pytest.mark.parametrize("alter", [overwrite, overwrite_and_put_the_time_back, swap])
def test_neither_a_save_nor_a_checkpoint_vouches_for_an_altered_file(folder, alter):
    image = save(folder, {"a": filled(1, 1)})
    alter(*tensor_files(folder))
    folder.save("ada/x", image, 0)
    assert firsts(Folder(folder.path).load()) == {"a": 1}
    alter(*tensor_files(folder))
    folder.add_checkpoint(Checkpoint({}, "rescue"), image, False, lambda growth: None)
    assert firsts(folder.load_checkpoint("rescue")) == {"a": 1}


def test_silent_damage_that_one_workspace_finds_is_mended_in_its_forks_too(
    folder, tmp_path, monkeypatch
):
    checkpoint(folder, "first", blobs := {"a": filled(1, 1)})
    (tmp_path / "fork").mkdir()
    (fork := Folder(tmp_path / "fork")).save("ada/x", Image(Contents(blobs)), 0, [folder])
    monkeypatch.setattr(integrity, "_is_untouched", lambda before, now: True)  # as bits rot
    overwrite(*tensor_files(folder))
    with pytest.raises(files.Unreadable, match="checksum"):
        folder.load_checkpoint("first")
    for each in (fork, folder):
        save(each, blobs)
        assert firsts(Folder(each.path).load()) == {"a": 1}


def test_a_save_reads_no_file_that_has_only_been_linked(folder, tmp_path, monkeypatch):
    monkeypatch.delattr("outboard_server.state.storage.tensor_files.read")
    save(folder, blobs := {"a": filled(1)})
    (tmp_path / "fork").mkdir()
    (fork := Folder(tmp_path / "fork")).save("ada/x", Image(Contents(blobs)), 0, [folder])
    save(folder, blobs)
    save(fork, {})
    save(folder, blobs)
    assert len(tensor_files(folder)) == 1


def test_loading_allocates_only_the_tensors_that_it_needs(folder):
    small = filled(2)
    checkpoint(folder, "both", {"large": filled(1, 16 * MIB), "small": small})
    save(folder, {"small": small})
    tracemalloc.start()
    try:
        assert firsts(Folder(folder.path).load()) == {"small": 2}
        assert tracemalloc.get_traced_memory()[1] < 4 * MIB
    finally:
        tracemalloc.stop()


def test_the_files_of_an_unreadable_snapshot_outlast_its_checkpoints(folder):
    checkpoint(folder, "old", {"a": filled(1)})
    save(folder, {"a": filled(2)})
    (folder.path / "snapshot").rename(folder.path / "kept")
    with pytest.raises(files.Unreadable):
        (folder := Folder(folder.path)).load()
    folder.delete_checkpoint("old")
    (folder.path / "kept").rename(folder.path / "snapshot")
    assert firsts(folder.load()) == {"a": 2}


@pytest.mark.parametrize("pattern", ["snapshot", "*.safetensors"])
def test_any_damage_is_blamed_on_its_file_and_left_alone(folder, pattern):
    save(folder, {"a": ManagedTensor(np.ones((2, 3), np.float32)), "b": filled(1)})
    (path,) = folder.path.glob(pattern)
    good = path.read_bytes()
    flips = [
        good[:at] + bytes([good[at] ^ bit]) + good[at + 1 :]
        for at in range(len(good))
        for bit in (1, 8)
    ]
    for damaged in [*flips, b"", good[:-1], good + b"\n", None]:
        path.unlink() if damaged is None else path.write_bytes(damaged)
        before = contents(folder.path)
        with pytest.raises(files.Unreadable, match=path.name):
            Folder(folder.path).load()
        assert contents(folder.path) == before


def test_checkpoints_share_files_and_free_them(folder):
    frozen = filled(1, MIB)
    for number in range(3):
        checkpoint(folder, str(number), {"frozen": frozen, "head": filled(number)})
    assert MIB < folder.checkpoint_size.nbytes < MIB + 5000
    assert len(tensor_files(folder)) == 3
    save(folder, {})
    assert firsts(folder.load_checkpoint("1")) == {"frozen": 1, "head": 1}
    for name in "012":
        folder.delete_checkpoint(name)
    assert (list(contents(folder.path)), folder.checkpoint_size.nbytes) == (["snapshot"], 0)


def test_the_files_of_an_unreadable_checkpoint_are_kept_for_its_repair(folder):
    checkpoint(folder, "old", {"a": filled(1)})
    (manifest,) = folder.path.glob("*.checkpoint")
    good = manifest.read_bytes()
    manifest.write_bytes(good[:-9])
    (folder := Folder(folder.path)).load()
    for value in range(2, 6):
        save(folder, {"a": filled(value)})
    assert len(tensor_files(folder)) == 2
    manifest.write_bytes(good)
    assert firsts(folder.load_checkpoint("old")) == {"a": 1}


def test_the_background_saves_soon_after_a_change_but_rests_after_slow_writes():
    schedule = Schedule(revision=0)
    assert not schedule.is_due(0, now=100)
    assert [schedule.is_due(1, 100), schedule.is_due(2, 110), schedule.is_due(3, 115)] == [0, 0, 1]
    schedule.note_save(3, started=115, ended=125)  # one slow write is no reason
    assert [schedule.is_due(4, 125), schedule.is_due(4, 140)] == [False, True]
    schedule.note_save(4, started=140, ended=150)
    assert [schedule.is_due(5, 150), schedule.is_due(5, 339), schedule.is_due(5, 341)] == [0, 0, 1]
    schedule.note_failure(now=341)
    assert [schedule.is_due(5, 342), schedule.is_due(5, 356)] == [False, True]
