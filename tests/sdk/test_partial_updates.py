"""Every way to write a part of a blob gives NumPy's result, and takes no memory of its size."""

import numpy as np
import pytest

import outboard as ob

F32 = np.float32
CACHE = np.random.default_rng(0).integers(-9, 9, (2, 3, 1024, 32)).astype(F32)
NEW = np.arange(2 * 3 * 2 * 32, dtype=F32).reshape(2, 3, 2, 32)

STATEMENTS = [
    "c[:, :, pos] = k[:, :, 0]",
    "c[:, :, 7] = k[:, :, 0]",
    "c[:, :, pos : pos + 2] = k",
    "c[:, :, pos : pos + k.shape[2]] += k",
    "c[:, :, 2 * pos : 2 * (pos + 2) : 2] = k",
    "c[:, :, pos % 3 : pos % 3 + 2] *= k",
    "c[..., 5:7, :] -= k",
    "c[:, :, pos + np.arange(2)] = k",
    "c[:, :, pos + np.zeros(2, int)] = k",
    "c[1, ::-1, -pos, 3:9] = 5",
    "c[np.arange(2), :, pos + np.arange(2)] = k[:, :, 1]",
    "for layer in range(2): c[layer, :, pos] = k[layer, :, 0] + c[:, 0, pos].sum()",
]


@pytest.mark.parametrize("statement", STATEMENTS)
def test_a_statement_on_a_blob(ws, statement):
    def write(c, pos, k):
        exec(statement, {"np": np, "c": c, "pos": pos, "k": k})

    @ws.function
    def step(pos, k):
        write(cache := ws["cache"], pos, k)
        ws["cache"] = cache
        return k[0, :, :1] @ cache[0, :, :1000].mT

    ws.feed("cache", expected := CACHE.copy())
    for pos in np.int64([4, 5, 300]):
        write(expected, pos, NEW)
        np.testing.assert_allclose(step(pos, NEW), NEW[0, :, :1] @ expected[0, :, :1000].mT, 1e-5)
    np.testing.assert_array_equal(ws.fetch("cache"), expected)
    profile = step.profile(pos, NEW)
    assert profile.peak_bytes < CACHE.nbytes / 8
    assert profile.stretches == 1


@pytest.mark.parametrize("how", ["traced", "eager"])
def test_a_blob_can_be_written_to_directly(ws, how):
    def write(blobs, pos, k):
        blobs["cache"][:, :, pos : pos + 2] = k
        blobs["cache"][0, 1, pos] += 100
        blobs["cache"][1, 1, [3, 4]] = k[0, 0]

    ws.feed("cache", CACHE)
    write(expected := {"cache": CACHE.copy()}, 9, NEW)
    if how == "traced":
        ws.function(lambda pos, k: write(ws, pos, k))(np.int64(9), NEW)
    else:
        write(ws, ws.tensor(9), ws.tensor(NEW))
    np.testing.assert_array_equal(ws.fetch("cache"), expected["cache"])


def test_a_loop_writes_to_a_blob_but_not_to_a_tensor_from_outside(ws):
    def count(container):
        def body(i):
            container()[i] = i
            return i + 1

        return ob.while_loop(lambda i: i < 3, body, 0)

    ws.feed("counts", np.full(4, 9))
    ws.function(lambda: count(lambda: ws["counts"]))()
    assert ws.fetch("counts").tolist() == [0, 1, 2, 9]
    with pytest.raises(ob.TracingError, match="cannot change a tensor from outside"):
        ws.function(lambda: count(lambda outside=ws["counts"]: outside))()


@pytest.mark.parametrize("pos", [-1, 1023, 2**62])
def test_a_write_at_a_run_time_offset_must_lie_in_range(ws, pos):
    @ws.function
    def step(pos):
        ws["cache"][0, 0, 0] = 77
        ws["cache"][:, :, pos : pos + 2] = NEW

    ws.feed("cache", CACHE)
    with pytest.raises(ob.IndexOutOfRangeError, match=f"length 2 at the offset {pos} is out"):
        step(np.int64(pos))
    np.testing.assert_array_equal(ws.fetch("cache"), CACHE)


@pytest.mark.parametrize("size", [3, 5])
def test_a_read_at_a_run_time_offset_is_clamped_as_it_is_eagerly(ws, size):
    def reads(x, i):
        return x[i : i + 4], x[-i : -i + 1], x[i - 4 : i : 2]

    @ws.function
    def step(x, i):
        ws["calls"][1] += 1
        return reads(x, i)

    x, offsets = np.arange(float(size)), np.arange(-2, 7)
    ws.feed("calls", np.zeros(64))
    for i in offsets:
        np.testing.assert_equal(step(x, i), reads(x, i))
        np.testing.assert_equal([y.numpy() for y in reads(ws.tensor(x), ws.tensor(i))], reads(x, i))
    assert ws.fetch("calls")[1] == len(offsets)


def test_a_read_in_a_loop_is_clamped_and_has_a_gradient(ws):
    def gradient(x, starts):
        total, _ = ob.scan(lambda total, i: (total + x[i : i + 4].mean(), None), x[0] * 0, starts)
        return ob.grad(total, x)

    got = ws.function(gradient)(np.arange(6.0), np.array([0, 4]))
    np.testing.assert_array_equal(got, [0.25] * 4 + [0.5] * 2)


def test_a_read_whose_shape_the_trace_knows_cannot_be_clamped(ws):
    mean = ws.function(lambda x, i: (part := x[i : i + 4]).sum() / len(part))
    assert mean(np.arange(6.0), np.int64(1)) == 2.5
    with pytest.raises(ob.IndexOutOfRangeError, match=r"offset 3 is out .* has read its shape"):
        mean(np.arange(6.0), np.int64(3))


def test_a_slice_whose_length_depends_on_data_is_clamped(ws):
    x = np.arange(6.0)
    step = ws.function(lambda x, a, b: (x[a:b], x[:b], x[b::a], x[b : b - 2 : -1]))
    for a, b in np.int64([[1, 4], [2, 99], [-3, -1]]):
        expected = x[a:b], x[:b], x[b::a], x[b : b - 2 : -1]
        for ours, theirs in zip(step(x, a, b), expected, strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)


def test_gradients_pass_through_slices_at_run_time_offsets(ws):
    def f(x, y):
        pos = ob.argmax(ob.asarray([0, 0, 1]) + 0 * y.sum())
        return ob.scatter(x, np.s_[pos : pos + 2, 1:], y)[pos + 1 : pos + 3] ** 2

    rng = np.random.default_rng(0)
    ob.check_gradients(ws.function(f), rng.normal(size=(6, 3)), rng.normal(size=(2, 2)))


def test_attention_reads_a_cache_that_takes_chunks_of_any_length(ws):
    @ws.function
    def step(pos, k):
        ws["cache"][:, :, pos : pos + k.shape[2]] = k
        return ob.attention(k[:, :, :1], ws["cache"], ws["cache"])

    ws.feed("cache", expected := CACHE / 16)
    for length in (2, 3, 5, 9):
        k = CACHE[:, :, -length:] / 8
        expected[:, :, length : 2 * length] = k
        weights = np.exp(k[:, :, :1] @ expected.mT / 32**0.5)
        attended = weights / weights.sum(-1, keepdims=True) @ expected
        np.testing.assert_allclose(step(np.int64(length), k), attended, atol=1e-5)
    assert step.profile(np.int64(0), k).peak_bytes < CACHE.nbytes / 4
