"""Updates in place give what NumPy gives, in every kind of plan, or else leave blobs whole."""

import numpy as np
import pytest

import outboard as ob
from outboard_kernels.backend import DeviceFailed
from outboard_kernels.cuda.backend import CudaBackend
from outboard_server.execution.scheduling.callers import Caller
from support.engine import Engine, blob

SHAPE = (6, 4, 8)
ON_ARRAYS = {"set": np.ndarray.__setitem__, "add": np.add.at, "max": np.maximum.at}


def scatter_array(x, key, values, mode):
    x = x.copy()
    ON_ARRAYS[mode](x, key, np.array(values))
    return x


def random_key(rng, offset, indices):
    """`offset` is 0, 1 or 2, and `indices` are below 4 and may repeat."""
    key, has_indices = [], False
    for extent in SHAPE[: rng.integers(1, 4)]:
        parts = [slice(None), int(rng.integers(extent)), slice(None, None, -2), offset]
        parts += [slice(offset, offset + 2), indices]
        choice = rng.integers(len(parts))
        has_indices |= choice > 0
        key.append(parts[choice])
    return tuple(key) if has_indices else (offset,)


def program(seed, blobs, offset, indices, scatter):
    """Writes, between reads whose results are used at once, after later writes, or at the end."""
    rng = np.random.default_rng(seed)
    blobs, reads = dict(blobs), []
    for _ in range(7):
        name, other = rng.choice(list(blobs), 2).tolist()
        key, x = random_key(rng, offset, indices), blobs[name]
        look = blobs[other][random_key(rng, offset, indices)]
        reads.append([look, look * 2, x[1].T, x[0] @ x[1].T, (x + 1)[2]][rng.integers(5)])
        match rng.integers(3):
            case 0:
                values = reads[rng.integers(len(reads))].sum() % 7
            case 1:
                values = blobs[other][::-1][key]  # It may overlap what it is written to.
            case _:
                values = x[key] % 5 + 1
        blobs[name] = scatter(x, key, values, rng.choice(list(ON_ARRAYS)).item())
        if rng.integers(6) == 0:  # The old value is read only after the write.
            reads.append(x[random_key(rng, offset, indices)])
    return blobs, [read for read in reads if rng.integers(2)] + [blobs["a"][3]]


@pytest.mark.parametrize("seed", range(3))
def test_random_updates_that_sometimes_fail(driver, seed):
    fused, plain = CudaBackend(driver), CudaBackend(driver, optimize=False)
    for engine in Engine(fused), Engine(plain), Engine():
        assert check(engine, seed)


def test_more_random_updates_on_the_cpu():
    assert sum(check(Engine(), seed) for seed in range(3, 80)) > 60


@pytest.mark.parametrize("runs_before", [0, 1])
def test_a_library_that_fails_after_a_write_leaves_the_blob_whole(emulated, runs_before):
    def step(row):
        cache = blob("cache", ob.scatter(blob("cache"), row, 1, "add"))
        return cache @ cache.T

    def fail(*_):
        raise DeviceFailed("the product could not be launched")

    engine = Engine(CudaBackend(emulated))
    engine.feed("cache", np.zeros((4, 4), np.float32))
    for _ in range(runs_before):
        engine.run(step, 1)
    gemm, emulated.gemm = emulated.gemm, fail
    with pytest.raises(DeviceFailed, match="could not be launched"):
        engine.run(step, 1)
    emulated.gemm = gemm
    engine.run(step, 2)
    assert engine.fetch("cache")[:, 0].tolist() == [0, runs_before, 1, 0]


def test_a_gpu_copies_a_blob_only_while_it_is_shared(emulated):
    def write(row):
        return blob("cache", ob.scatter(blob("cache"), row, 1))[0]

    engine = Engine(CudaBackend(emulated))
    engine.feed("cache", np.zeros((1000, 4), np.float32))
    engine.run(write, 0)
    with Caller(engine.account):
        engine.workspace.capture()[1].release()
        engine.run(write, 1)
        assert emulated.counts["copied bytes"] == 0
        image, lease = engine.workspace.capture()
        with lease:
            engine.run(write, 2)
            engine.run(write, 3)
            assert image.contents.blobs["cache"].read().sum() == 2 * 4
    assert emulated.counts["copied bytes"] == 16_000
    assert engine.fetch("cache").sum() == 4 * 4


def check(engine, seed):
    """Return whether any update was made in place."""

    def body(offset, indices, last):
        new, outputs = program(seed, {n: blob(n) for n in "ab"}, offset, indices, ob.scatter)
        for name, value in new.items():
            blob(name, value)
        return [*outputs, new["b"][last]]

    rng = np.random.default_rng(seed)
    blobs = {name: rng.integers(-3, 4, SHAPE).astype(np.float32) for name in "ab"}
    engine.feed_together({name: array.copy() for name, array in blobs.items()})
    for last in (0, 99, 1, 2, 99):
        offset, indices = rng.integers(3), rng.integers(0, 4, 3)
        if last == 99:
            with pytest.raises(ob.IndexOutOfRangeError, match="99"):
                engine.run(body, offset, indices, last)
        else:
            blobs, expected = program(seed, blobs, offset, indices, scatter_array)
            results = engine.run(body, offset, indices, last)
            for ours, theirs in zip(results, [*expected, blobs["b"][last]], strict=True):
                np.testing.assert_array_equal(ours, theirs)
            del results, ours
        for name, array in blobs.items():
            np.testing.assert_array_equal(engine.fetch(name), array)
    return "scatter_in_place" in engine.primitives
